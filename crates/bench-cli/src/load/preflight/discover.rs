//! Asks a server what it serves, through its protocol.

use bytes::Bytes;
use futures_util::future::BoxFuture;

use crate::data::api::Api;
use crate::data::record::Fault;
use crate::load::endpoint::Endpoint;
use crate::load::protocol::{self, ServedModel, Server};
use crate::load::transport::{self, Transport};

/// Lets a protocol call the server behind a transport.
pub struct Calls<'a>(pub &'a dyn Transport);

impl Server for Calls<'_> {
    fn call<'a>(&'a self, route: &'a str, body: Option<Bytes>) -> BoxFuture<'a, Result<Vec<u8>, Fault>> {
        Box::pin(transport::call(self.0, route, body))
    }
}

/// The models that the server lists. Not every server has a list: that is an empty one, not a fault.
pub async fn models(endpoint: &Endpoint) -> Result<Vec<ServedModel>, Fault> {
    let (protocol, transport) = (endpoint.plan.api.protocol(), &*endpoint.transport);
    let mut own = protocol.models(&Calls(transport)).await?;
    if protocol.is_grpc() {
        return Ok(own);
    }
    match openai_listing(transport).await {
        listed if own.is_empty() => return listed,
        // Where a server has both lists, OpenAI's may say more.
        Ok(listed) => {
            for fuller in listed {
                if let Some(model) = own.iter_mut().find(|model| model.name == fuller.name) {
                    *model = ServedModel {
                        context_tokens: model.context_tokens.or(fuller.context_tokens),
                        ..fuller
                    };
                }
            }
        }
        Err(_) => {}
    }
    Ok(own)
}

/// Servers of any API may have this list, so every protocol has a say in its order.
pub async fn openai_listing(transport: &dyn Transport) -> Result<Vec<ServedModel>, Fault> {
    let mut models = protocol::openai_models(&Calls(transport)).await?;
    models.sort_by_key(|model| {
        Api::all().find_map(|api| api.protocol().model_rank(&model.name)).unwrap_or(usize::MAX)
    });
    Ok(models)
}

pub async fn configure(endpoint: &mut Endpoint, streaming: bool) -> Result<(), Fault> {
    let server = Calls(&*endpoint.transport);
    endpoint.plan.api.protocol().configure(&server, &mut endpoint.plan, streaming).await
}

pub async fn after_first_use(endpoint: &mut Endpoint) {
    let (plan, server) = (&mut endpoint.plan, Calls(&*endpoint.transport));
    let loaded = plan.api.protocol().loaded_context(&server, &plan.model).await;
    plan.context_tokens = loaded.or(plan.context_tokens);
}
