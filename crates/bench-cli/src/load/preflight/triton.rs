//! Asks Triton, over HTTP or gRPC, which models it has and how each is called.

use prost::Message;
use serde_json::Value;

use super::Needs;
use super::discover::{ServedModel, entries, if_served, page};
use crate::data::api::{Api, TritonInput, TritonModel};
use crate::data::record::{Fault, FaultKind};
use crate::load::endpoint::Endpoint;
use crate::load::protocol::kserve::{
    self, ConfigResponse, IndexRequest, IndexResponse, MetadataResponse, ModelName, Tensor,
};
use crate::load::transport::{self, Transport};

/// The entrances to TensorRT-LLM's pipeline, the usual one first.
const ENTRANCES: [&str; 2] = ["ensemble", "tensorrt_llm_bls"];
const TEXT_INPUT: &str = "text_input";
/// How many models' configurations are read in search of one that takes text.
const MOST_CANDIDATES: usize = 32;

/// Sorts a pipeline's entrance before every other model.
pub fn rank(name: &str) -> usize {
    ENTRANCES.iter().position(|entrance| *entrance == name).unwrap_or(ENTRANCES.len())
}

/// Triton can close each group of its calls on its own.
fn is_restricted(fault: &Fault) -> bool {
    fault.message.contains("restricted")
}

async fn unary<T: Message + Default>(
    transport: &dyn Transport,
    method: &str,
    request: &impl Message,
) -> Result<T, Fault> {
    kserve::only_message(
        &transport::call(transport, &kserve::route(method), Some(kserve::frame(request))).await?,
    )
}

/// What the server calls itself, if it speaks KServe.
pub async fn server_name(api: Api, transport: &dyn Transport) -> Option<String> {
    if api == Api::TritonGrpc {
        // The server's metadata begins as a model's does.
        return Some(unary::<ModelName>(transport, "ServerMetadata", &()).await.ok()?.name);
    }
    Some(page(transport, "/v2").await.ok()?["name"].as_str()?.to_owned())
}

/// The ready models, with the likeliest to take text first.
pub async fn models(api: Api, transport: &dyn Transport) -> Result<Vec<ServedModel>, Fault> {
    let mut names = match index(api, transport).await {
        Err(fault) if is_restricted(&fault) => Vec::new(),
        listed => if_served(listed)?.unwrap_or_default(),
    };
    if names.is_empty() && matches!(configuration(api, transport, ENTRANCES[0]).await, Ok(Some(_))) {
        names.push(ENTRANCES[0].into());
    }
    names.dedup();
    names.sort_by_key(|name| rank(name));
    for place in 0..names.len().min(MOST_CANDIDATES) {
        if let Ok(Some((model, _))) = configuration(api, transport, &names[place]).await
            && model.input(TEXT_INPUT).is_some()
        {
            names[..=place].rotate_right(1);
            break;
        }
    }
    Ok(names.into_iter().map(|name| ServedModel { name, ..ServedModel::default() }).collect())
}

async fn index(api: Api, transport: &dyn Transport) -> Result<Vec<String>, Fault> {
    if api == Api::TritonGrpc {
        let index: IndexResponse = unary(transport, "RepositoryIndex", &IndexRequest { ready: true }).await?;
        return Ok(index.models.into_iter().map(|model| model.name).collect());
    }
    let body = transport::call(transport, "/v2/repository/index", Some(r#"{"ready":true}"#.into())).await?;
    let index: Value = serde_json::from_slice(&body).unwrap_or_default();
    Ok(entries(&index).filter_map(|model| Some(model["name"].as_str()?.to_owned())).collect())
}

/// Also tells whether each response repeats the text so far. `None` if the server does not tell.
async fn configuration(
    api: Api,
    transport: &dyn Transport,
    name: &str,
) -> Result<Option<(TritonModel, bool)>, Fault> {
    const ACCUMULATE: &str = "accumulate_tokens";
    let is_yes = |text: &str| matches!(&*text.to_lowercase(), "true" | "yes" | "1" | "t");
    if api == Api::TritonGrpc {
        let reply: ConfigResponse = match unary(transport, "ModelConfig", &ModelName::parse(name)).await {
            Err(Fault { kind: FaultKind::Http(501), .. }) => return Ok(None),
            reply => reply?,
        };
        return Ok(reply.config.map(|config| {
            let inputs = config
                .input
                .iter()
                .map(|input| TritonInput { name: input.name.clone(), datatype: input.datatype().into() });
            let model = TritonModel {
                inputs: inputs.collect(),
                batched: config.max_batch_size > 0,
                decoupled: config.model_transaction_policy.is_some_and(|policy| policy.decoupled),
            };
            (model, config.parameters.get(ACCUMULATE).is_some_and(|value| is_yes(&value.string_value)))
        }));
    }
    let config = page(transport, &format!("/v2/models/{name}/config")).await?;
    let input = |input: &Value| {
        let datatype =
            input["data_type"].as_str().unwrap_or_default().replace("TYPE_", "").replace("STRING", "BYTES");
        Some(TritonInput { name: input["name"].as_str()?.into(), datatype })
    };
    let model = TritonModel {
        inputs: entries(&config["input"]).filter_map(input).collect(),
        batched: config["max_batch_size"].as_u64() > Some(0),
        decoupled: config["model_transaction_policy"]["decoupled"] == true,
    };
    let accumulates = config["parameters"][ACCUMULATE]["string_value"].as_str().is_some_and(is_yes);
    Ok((!model.inputs.is_empty()).then_some((model, accumulates)))
}

/// Says less than the configuration, but every KServe server has it.
async fn metadata(api: Api, transport: &dyn Transport, name: &str) -> Option<TritonModel> {
    let tensors = if api == Api::TritonGrpc {
        unary::<MetadataResponse>(transport, "ModelMetadata", &ModelName::parse(name)).await.ok()?.inputs
    } else {
        let tensor = |input: &Value| {
            let shape = entries(&input["shape"]).filter_map(Value::as_i64).collect();
            Some(Tensor {
                name: input["name"].as_str()?.into(),
                datatype: input["datatype"].as_str()?.into(),
                shape,
            })
        };
        entries(&page(transport, &format!("/v2/models/{name}")).await.ok()?["inputs"])
            .filter_map(tensor)
            .collect()
    };
    let batched = tensors.first()?.shape.len() > 1;
    let inputs =
        tensors.into_iter().map(|Tensor { name, datatype, .. }| TritonInput { name, datatype }).collect();
    Some(TritonModel { inputs, batched, decoupled: true })
}

/// Fits the endpoint's dialect to its model. Where the server tells nothing, the probe will show what works.
pub async fn describe(endpoint: &mut Endpoint, needs: Needs) -> Result<(), Fault> {
    let (plan, transport) = (&mut endpoint.plan, &*endpoint.transport);
    let described = match configuration(plan.api, transport, &plan.model).await {
        Err(fault) if fault.kind != FaultKind::Http(403) && !is_restricted(&fault) => return Err(fault),
        Ok(Some(found)) => Some(found),
        _ => metadata(plan.api, transport, &plan.model).await.map(|model| (model, false)),
    };
    let Some((model, accumulates)) = described else { return Ok(()) };
    if model.input(TEXT_INPUT).is_none() {
        let names: Vec<&str> = model.inputs.iter().map(|input| input.name.as_str()).collect();
        return Err(Fault::new(
            FaultKind::BadResponse,
            format!(
                "the model {} takes {} and no {TEXT_INPUT}; name one that takes text with --model",
                plan.model,
                names.join(", ")
            ),
        ));
    }
    if needs.streaming && !model.decoupled {
        log::info!(
            "warning: this Triton model is not decoupled, so it cannot stream; try --mode non-stream.",
        );
    }
    (plan.dialect.triton, plan.dialect.cumulative) = (Some(model), accumulates.then_some(true));
    Ok(())
}
