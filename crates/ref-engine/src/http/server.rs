//! Binds the port, loads the model and routes requests.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{RwLock, Semaphore, oneshot};

use super::app::App;
use super::body::UPLOAD_BYTES;
use super::error::ApiError;
use super::shared_detokenizer::SharedDetokenizer;
use super::{connections, llamacpp, openai, tasks, triton};
use crate::delays::Delays;
use crate::device;
use crate::engine::Engine;
use crate::host::note;
use crate::model::{Downloaded, Model};
use crate::scheduler::Scheduler;
use crate::{Error, ServeOptions};

/// The system lowers this to its own limit.
const LISTEN_BACKLOG: u32 = 65_535;

pub struct Server {
    app: Arc<App>,
    listener: TcpListener,
    address: SocketAddr,
    engine_result: oneshot::Receiver<Result<(), Error>>,
}

impl Server {
    /// Claims the port, loads the model, and only then accepts connections.
    pub async fn start(options: ServeOptions, downloaded: Downloaded) -> Result<Self, Error> {
        let (socket, wanted) = bind(&options.host, options.port).await?;
        let model = Model::load(&options.model, downloaded.model.as_deref())?;
        let draft = options
            .drafts
            .draft_model
            .as_ref()
            .map(|name| Model::load(name, downloaded.draft.as_deref()))
            .transpose()?;
        options.unused_flags_warning(model.weights.is_none()).into_iter().for_each(note);
        let (device, limits) = device::open(&options, &model, draft.as_ref())?;
        let scheduler = Scheduler::new(&options, limits, &*device, &model.end_tokens);
        let (engine, engine_result) =
            Engine::start(scheduler, device, Delays::new(&options.faults, Instant::now()))?;
        let listener = socket.listen(LISTEN_BACKLOG).map_err(cannot_listen(wanted))?;
        let address = listener.local_addr().map_err(cannot_listen(wanted))?;
        let app = App {
            model,
            context: limits.context,
            engine,
            detokenizer: SharedDetokenizer::start()?,
            permits: Arc::new(Semaphore::new(options.slots + options.queue)),
            upload_bytes: Arc::new(Semaphore::new(UPLOAD_BYTES)),
            requests_seen: AtomicU64::new(0),
            event_loop: RwLock::new(()),
            options,
        };
        Ok(Self { app: Arc::new(app), listener, address, engine_result })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub async fn run(self) -> Result<(), Error> {
        tokio::select! {
            never = connections::serve(self.listener, routes(Arc::clone(&self.app)), &self.app.options) => match never {},
            result = self.engine_result => result.unwrap_or_else(|_| Err(Error::runtime("the engine's thread crashed"))),
        }
    }
}

async fn bind(host: &str, port: u16) -> Result<(TcpSocket, SocketAddr), Error> {
    let found = tokio::net::lookup_host((host, port))
        .await
        .ok()
        .and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    let address =
        found.ok_or_else(|| Error::usage(format!("--host {host} is not an address; try 127.0.0.1")))?;
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // On Windows this would let two servers share the port.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address).map(|()| (socket, address))
    };
    bind().map_err(cannot_listen(address))
}

fn cannot_listen(address: SocketAddr) -> impl Fn(std::io::Error) -> Error {
    move |cause| {
        let is_foreign = cause.kind() == std::io::ErrorKind::AddrNotAvailable;
        let advice = if is_foreign {
            "--host must be an address of this machine"
        } else {
            "--port 0 picks a free port"
        };
        Error::runtime(format!("cannot listen on {address}: {cause}; {advice}"))
    }
}

fn routes(app: Arc<App>) -> Router {
    let refuse = |status| {
        async move |method: Method, uri: Uri| {
            ApiError::new(
                status,
                format!("there is no {method} {}; try POST /v1/chat/completions", uri.path()),
            )
        }
    };
    Router::new()
        .route("/health", get(async || axum::Json(serde_json::json!({"status": "ok"}))))
        .route("/metrics", get(metrics))
        .merge(openai::routes())
        .merge(tasks::routes())
        .merge(triton::routes())
        .merge(llamacpp::routes())
        .fallback(refuse(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED))
        .layer(middleware::from_fn_with_state(Arc::clone(&app), await_frontend))
        .with_state(app)
}

async fn await_frontend(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    app.await_frontend().await;
    next.run(request).await
}

async fn metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    (
        [(header::CONTENT_TYPE, "text/plain; version=0.0.4")],
        app.engine.stats().to_prometheus(&app.options.model),
    )
}
