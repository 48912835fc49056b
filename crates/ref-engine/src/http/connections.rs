//! Accepts connections, and closes those that keep the server waiting.
//!
//! hyper's own timeout covers neither a client that sends nothing at all nor HTTP/2, and `axum::serve` can close
//! nothing to make room.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::Request;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use crate::ServeOptions;

/// For health checks and for clients' idle pools, beyond a connection for each slot and each place in the queue.
const SPARE_CONNECTIONS: usize = 1024;
/// Bounds the headers, and what is buffered for a connection in either direction.
const BUFFER_BYTES: usize = 64 << 10;
/// A client that has waited less than this may be about to send, and is not closed to make room.
const GRACE: Duration = Duration::from_millis(200);
/// A connection outlasts its timeout by one to two of these, so that a late body gets its 408 first.
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);

/// Whose turn it is on one connection.
struct Activity {
    /// Requests that have arrived whole and are not yet answered in full.
    serving: usize,
    /// When it was opened, or a request last began or ended.
    since: Instant,
}

#[derive(Clone)]
struct SharedActivity(Arc<Mutex<Activity>>);

impl SharedActivity {
    fn lock(&self) -> MutexGuard<'_, Activity> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How long the server has been waiting for this client.
    fn waited(&self, now: Instant) -> Duration {
        let activity = self.lock();
        if activity.serving == 0 { now.saturating_duration_since(activity.since) } else { Duration::ZERO }
    }
}

/// One request, for as long as its body or its response's body lives.
struct Exchange {
    activity: SharedActivity,
    has_arrived: OnceLock<()>,
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let mut activity = self.activity.lock();
        activity.serving -= usize::from(self.has_arrived.get().is_some());
        activity.since = Instant::now();
    }
}

/// Dropped with the request's body, once a handler has read it or has no use for it.
struct Upload(Arc<Exchange>);

impl Drop for Upload {
    fn drop(&mut self) {
        self.0.has_arrived.get_or_init(|| self.0.activity.lock().serving += 1);
    }
}

struct Connection {
    activity: SharedActivity,
    task: JoinHandle<()>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub async fn serve(listener: TcpListener, routes: Router, options: &ServeOptions) -> Infallible {
    let (most, mut open) = (options.slots + options.queue + SPARE_CONNECTIONS, Vec::<Connection>::new());
    let mut sweeps = tokio::time::interval(SWEEP_INTERVAL);
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => {
                    while open.len() >= most {
                        make_room(&mut open).await;
                    }
                    open.push(start(stream, routes.clone(), options));
                }
                Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
                // Out of descriptors or of memory.
                Err(_) => make_room(&mut open).await,
            },
            _ = sweeps.tick() => {
                let (now, limit) = (Instant::now(), options.client_timeout + SWEEP_INTERVAL);
                open.retain(|connection| !connection.task.is_finished() && connection.activity.waited(now) < limit);
            }
        }
    }
}

/// Closes the connection that has kept the server waiting longest, or else waits a moment.
async fn make_room(open: &mut Vec<Connection>) {
    let (now, before) = (Instant::now(), open.len());
    open.retain(|connection| !connection.task.is_finished());
    if open.len() < before {
        return;
    }
    match open.iter().map(|connection| connection.activity.waited(now)).zip(0..).max() {
        Some((waited, index)) if waited >= GRACE => {
            let task = &mut open.swap_remove(index).task;
            task.abort();
            // Its descriptor is free once it has ended.
            let _ = task.await;
        }
        _ => tokio::time::sleep(GRACE / 10).await,
    }
}

fn start(stream: TcpStream, routes: Router, options: &ServeOptions) -> Connection {
    // These fail only on a connection that is already broken.
    let _ = stream.set_nodelay(!options.faults.nagle);
    // The system then ends a connection whose client has stopped reading.
    #[cfg(target_os = "linux")]
    let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, options.client_timeout.as_millis() as u32);

    let activity = SharedActivity(Arc::new(Mutex::new(Activity { serving: 0, since: Instant::now() })));
    let (routes, shared) = (TowerToHyperService::new(routes), activity.clone());
    let service = service_fn(move |request: Request<Incoming>| {
        shared.lock().since = Instant::now();
        let exchange = Arc::new(Exchange { activity: shared.clone(), has_arrived: OnceLock::new() });
        let upload = Upload(Arc::clone(&exchange));
        let response = routes.call(request.map(|body| body.map_err(holding(upload))));
        async move { response.await.map(|response| response.map(|body| body.map_err(holding(exchange)))) }
    });
    let task = tokio::spawn(async move {
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().max_buf_size(BUFFER_BYTES);
        // An error concerns only this client, who has seen it.
        let _ = builder.serve_connection(TokioIo::new(stream), service).await;
    });
    Connection { activity, task }
}

/// Changes nothing. A body that is mapped with it keeps `value` alive.
fn holding<E>(value: impl Send + 'static) -> impl FnMut(E) -> E + Send + 'static {
    move |error| {
        let _held = &value;
        error
    }
}
