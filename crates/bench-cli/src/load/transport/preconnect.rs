//! Lets reqwest open a connection ahead of its request, without sending a byte of HTTP.
//!
//! reqwest connects only on behalf of a request. This layer around its connector takes the connection made for
//! a placeholder request, fails that before it is sent, and hands the connection to the next real request.

use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;

/// How long a request waits for a returning connection, which takes microseconds unless the server has closed it.
const RETURN_TIME: Duration = Duration::from_millis(2);

type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Default)]
pub struct State {
    /// The next connection is to be kept for a later request.
    pub keep_next: bool,
    /// The last reply's connection may still be on its way back to reqwest's pool.
    pub returning: bool,
    /// A request had to wait for a connection to be made.
    pub dialled: bool,
    /// reqwest does not let its connection type be named.
    kept: Option<Box<dyn Any + Send>>,
}

#[derive(Clone, Default)]
pub struct Preconnect(Arc<Mutex<State>>);

impl Preconnect {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

impl<S> tower_layer::Layer<S> for Preconnect {
    type Service = Connector<S>;

    fn layer(&self, inner: S) -> Connector<S> {
        Connector { inner, preconnect: self.clone() }
    }
}

#[derive(Clone)]
pub struct Connector<S> {
    inner: S,
    preconnect: Preconnect,
}

impl<S, R> tower_service::Service<R> for Connector<S>
where
    S: tower_service::Service<R, Error = BoxError>,
    S::Response: Send + 'static,
    S::Future: Send + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, destination: R) -> Self::Future {
        let mut state = self.preconnect.state();
        if let Some(kept) = state.kept.take().and_then(|kept| kept.downcast().ok()) {
            return Box::pin(std::future::ready(Ok(*kept)));
        }
        // reqwest races this against its pool, and would finish a needless connection even after the pool had won.
        if std::mem::take(&mut state.returning) {
            return Box::pin(async {
                tokio::time::sleep(RETURN_TIME).await;
                Err("the connection did not return".into())
            });
        }
        let connecting = self.inner.call(destination);
        if !std::mem::take(&mut state.keep_next) {
            state.dialled = true;
            return Box::pin(connecting);
        }
        let preconnect = self.preconnect.clone();
        Box::pin(async move {
            let connection = connecting.await?;
            preconnect.state().kept = Some(Box::new(connection));
            Err("the connection is kept for the next request".into())
        })
    }
}
