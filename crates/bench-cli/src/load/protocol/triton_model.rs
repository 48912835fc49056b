//! What Triton's HTTP and gRPC APIs share: choosing a model, its inputs and outputs, and the metric names.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::ask::Ask;
use super::cumulative::NewText;
use super::discovery::{ServedModel, if_served};
use super::finish;
use super::metrics::{Quantity, Series};
use super::update::{Update, Usage};
use crate::data::api::{Dialect, TritonInput, TritonModel};
use crate::data::plan::TargetPlan;
use crate::data::record::{Fault, FaultKind};

/// The models through which TensorRT-LLM's pipeline is called, the usual one first.
const PIPELINES: [&str; 2] = ["ensemble", "tensorrt_llm_bls"];
const TEXT_INPUT: &str = "text_input";
/// vLLM's backend takes its settings in this one input, as JSON inside a string.
const SAMPLING: &str = "sampling_parameters";
/// The output limit of TensorRT-LLM's LLM API model, which also tells that model from the others.
const LLM_API_LIMIT: &str = "sampling_param_max_tokens";
/// The parameter by which TensorRT-LLM's pipeline repeats all the text so far in each response.
pub const ACCUMULATE: &str = "accumulate_tokens";
/// How many models' configurations are read in search of one that takes text.
const MOST_CANDIDATES: usize = 32;
pub const PORT_ADVICE: &str =
    "Check --url and --api: Triton has one port for triton (8000) and another for triton-grpc (8001).";

/// Triton's calls that describe it and its models.
pub trait Repository: Sync {
    /// What the server calls itself, if it speaks KServe.
    fn server_name(&self) -> impl Future<Output = Option<String>> + Send;
    /// The names of the ready models.
    fn index(&self) -> impl Future<Output = Result<Vec<String>, Fault>> + Send;
    /// `None` if the server does not tell.
    fn configuration(&self, name: &str) -> impl Future<Output = Result<Option<Configuration>, Fault>> + Send;
    /// The inputs, each with its number of dimensions. It says less than the configuration, but every KServe
    /// server has it.
    fn metadata(&self, name: &str) -> impl Future<Output = Option<Vec<(TritonInput, usize)>>> + Send;
}

pub struct Configuration {
    pub model: TritonModel,
    /// The value of `ACCUMULATE`.
    pub accumulate: Option<String>,
}

pub fn rank(name: &str) -> Option<usize> {
    PIPELINES.iter().position(|pipeline| *pipeline == name)
}

/// Triton can close each group of its calls on its own.
fn is_restricted(fault: &Fault) -> bool {
    fault.message.contains("restricted")
}

/// The ready models, with the likeliest to take text first.
pub async fn models(repository: impl Repository) -> Result<Vec<ServedModel>, Fault> {
    let mut names = match repository.index().await {
        Err(fault) if is_restricted(&fault) => Vec::new(),
        listed => if_served(listed)?.unwrap_or_default(),
    };
    if names.is_empty() && matches!(repository.configuration(PIPELINES[0]).await, Ok(Some(_))) {
        names.push(PIPELINES[0].into());
    }
    names.dedup();
    names.sort_by_key(|name| rank(name).unwrap_or(usize::MAX));
    for place in 0..names.len().min(MOST_CANDIDATES) {
        let configuration = repository.configuration(&names[place]).await;
        if matches!(configuration, Ok(Some(found)) if found.model.input(TEXT_INPUT).is_some()) {
            names[..=place].rotate_right(1);
            break;
        }
    }
    Ok(names.into_iter().map(|name| ServedModel { name, ..ServedModel::default() }).collect())
}

pub async fn identify(repository: impl Repository) -> Option<Vec<ServedModel>> {
    repository.server_name().await?;
    Some(models(repository).await.unwrap_or_default())
}

/// Other KServe servers do not lay their ports out as Triton does: HTTP, gRPC, metrics.
pub async fn metrics_port_offset(repository: impl Repository, offset: u16) -> Option<u16> {
    (repository.server_name().await? == "triton").then_some(offset)
}

/// Fits the dialect to the model. Where the server tells nothing, the probe will show what works.
pub async fn configure(
    repository: impl Repository,
    plan: &mut TargetPlan,
    streaming: bool,
) -> Result<(), Fault> {
    let Configuration { model, accumulate } = match repository.configuration(&plan.model).await {
        Err(fault) if fault.kind != FaultKind::Http(403) && !is_restricted(&fault) => return Err(fault),
        Ok(Some(found)) => found,
        _ => {
            let inputs = repository.metadata(&plan.model).await.unwrap_or_default();
            let Some(batched) = inputs.first().map(|(_, dimensions)| *dimensions > 1) else { return Ok(()) };
            let inputs = inputs.into_iter().map(|(input, _)| input).collect();
            Configuration { model: TritonModel { inputs, batched, decoupled: true }, accumulate: None }
        }
    };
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
    if streaming && !model.decoupled {
        log::info!(
            "warning: this Triton model is not decoupled, so it cannot stream; try --mode non-stream.",
        );
    }
    // The LLM API model has no such parameter, and always does.
    let accumulates = model.input(LLM_API_LIMIT).is_some()
        || accumulate.is_some_and(|text| matches!(&*text.to_lowercase(), "true" | "yes" | "1" | "t"));
    (plan.dialect.triton, plan.dialect.cumulative) = (Some(model), accumulates.then_some(true));
    Ok(())
}

impl TritonModel {
    pub fn input(&self, name: &str) -> Option<&TritonInput> {
        self.inputs.iter().find(|input| input.name == name)
    }

    /// The declared model; or, where Triton would not tell, TensorRT-LLM's `ensemble`.
    pub fn of(dialect: &Dialect) -> Cow<'_, Self> {
        const ENSEMBLE: [(&str, &str); 7] = [
            ("text_input", "BYTES"),
            ("max_tokens", "INT32"),
            ("stream", "BOOL"),
            ("temperature", "FP32"),
            ("min_tokens", "INT32"),
            ("min_length", "INT32"),
            ("exclude_input_in_output", "BOOL"),
        ];
        let input =
            |(name, datatype): (&str, &str)| TritonInput { name: name.into(), datatype: datatype.into() };
        let assumed =
            || Cow::Owned(Self { inputs: ENSEMBLE.map(input).into(), batched: true, decoupled: true });
        dialect.triton.as_ref().map_or_else(assumed, Cow::Borrowed)
    }
}

/// Optional settings go only to inputs that the model declares: one backend ignores the rest, another fails.
pub fn body(ask: &Ask) -> Value {
    let (model, dialect) = (TritonModel::of(ask.dialect), ask.dialect);
    let mut body = json!({});
    let mut offer = |name: &str, value: Option<Value>| {
        // The LLM API model has a prefix before each sampling setting.
        for name in [name.to_owned(), format!("sampling_param_{name}")] {
            if let Some(value) = value.clone().filter(|_| model.input(&name).is_some()) {
                body[name] = value;
            }
        }
    };
    let full_length = dialect.ignore_eos.then(|| Value::from(ask.output_tokens));
    offer("stream", Some(ask.stream.into()));
    offer("streaming", Some(ask.stream.into()));
    offer("exclude_input_in_output", Some(true.into()));
    offer("exclude_input_from_output", Some(true.into()));
    offer("temperature", dialect.temperature.map(Value::from));
    offer("ignore_eos", dialect.ignore_eos.then_some(true.into()));
    offer("min_tokens", full_length.clone());
    offer("min_length", full_length);
    for count in ["return_num_input_tokens", "return_num_output_tokens"] {
        offer(count, dialect.stream_usage.then_some(true.into()));
    }
    offer("return_finish_reason", Some(true.into()));
    if model.input(SAMPLING).is_some() {
        body[SAMPLING] = json!({"max_tokens": ask.output_tokens});
        ask.add_sampling(&mut body[SAMPLING]);
    }
    if model.input(LLM_API_LIMIT).is_some() {
        body[LLM_API_LIMIT] = ask.output_tokens.into();
    } else if model.input(SAMPLING).is_none() || model.input("max_tokens").is_some() {
        body["max_tokens"] = ask.output_tokens.into();
    }
    body["text_input"] = ask.prompt().into();
    body
}

pub fn has_ignore_eos(dialect: &Dialect) -> bool {
    let holds_length = |input: &TritonInput| {
        matches!(
            input.name.trim_start_matches("sampling_param_"),
            SAMPLING | "ignore_eos" | "min_tokens" | "min_length"
        )
    };
    TritonModel::of(dialect).inputs.iter().any(holds_length)
}

/// It stays an object until now, so that `--extra-body` can merge into it.
pub fn with_sampling_as_text(mut body: Value) -> Value {
    if let Some(sampling) = body.get_mut(SAMPLING).filter(|sampling| sampling.is_object()) {
        *sampling = sampling.to_string().into();
    }
    body
}

/// The output tensors of one response, by either way that they came.
#[derive(Default)]
pub struct Outputs<'a> {
    pub text: Cow<'a, str>,
    pub input_tokens: Option<u32>,
    /// Of this response alone.
    pub output_tokens: Option<u32>,
    pub finish_reason: Option<Cow<'a, str>>,
}

pub struct Reader {
    new_text: NewText,
    output_tokens: Option<u32>,
}

impl Reader {
    pub fn new(dialect: &Dialect) -> Self {
        Self { new_text: NewText::new(dialect.cumulative == Some(true)), output_tokens: None }
    }

    pub fn update<'a>(&mut self, outputs: Outputs<'a>) -> Update<'a> {
        let finish_reason = outputs.finish_reason.filter(|reason| finish::is_given(reason));
        let counts = [self.output_tokens, outputs.output_tokens];
        self.output_tokens = counts.into_iter().flatten().reduce(u32::saturating_add);
        Update {
            text: self.new_text.of(outputs.text),
            usage: Usage { input: outputs.input_tokens, output: self.output_tokens, ..Usage::default() },
            finish_reason,
            ..Update::default()
        }
    }
}

pub fn quantity(series: &Series) -> Option<Quantity> {
    let has = |label: &str, value: &str| series.label(label) == Some(value);
    Some(match series.name_after("nv")? {
        // Triton's own queue stands before the engine's, so the two add up.
        "inference_pending_request_count" => Quantity::Queued,
        "trt_llm_request_metrics" if has("request_type", "waiting") => Quantity::Queued,
        "trt_llm_request_metrics" if has("request_type", "active") => Quantity::Running,
        "trt_llm_kv_cache_block_metrics" if has("kv_cache_block_type", "used") => Quantity::KvBlocksUsed,
        "trt_llm_kv_cache_block_metrics" if has("kv_cache_block_type", "max") => Quantity::KvBlocks,
        "trt_llm_inflight_batcher_metrics" if has("inflight_batcher_specific_metric", "paused_requests") => {
            Quantity::Paused
        }
        _ => return None,
    })
}
