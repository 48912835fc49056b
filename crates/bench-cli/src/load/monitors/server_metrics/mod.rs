//! Reads the server's Prometheus page while a step runs.

mod reading;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::data::record::{Fault, FaultKind};
use crate::data::timeline::ServerSample;
use crate::load::clock::Clock;
use crate::load::protocol::Series;
use crate::load::transport::{self, Transport};
use reading::{Counters, Reading};

/// Soon enough that a short step has a sample too.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// From the end of one reading to the start of the next, so that a slow page is read less often.
const PAUSE: Duration = Duration::from_millis(500);
/// The most that a reading may delay the start or the end of a step.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

/// The pages of a target's replicas: each one's URL without credentials, and a transport that leads to it.
#[derive(Clone)]
pub struct Source(Vec<(String, Arc<dyn Transport>)>);

impl Source {
    pub fn new(url: String, transport: Arc<dyn Transport>) -> Self {
        Self(vec![(url, transport)])
    }

    /// A page that both have is read once.
    pub fn and(mut self, mut other: Self) -> Self {
        other.0.retain(|(url, _)| self.0.iter().all(|(known, _)| known != url));
        self.0.append(&mut other.0);
        self
    }

    pub fn url(&self) -> String {
        self.0.iter().map(|(url, _)| url.as_str()).collect::<Vec<_>>().join(", ")
    }

    pub async fn survey(&self) -> Result<Content, Fault> {
        let text = promptly(self.text()).await?;
        Ok(if Reading::of(&text) != Reading::default() {
            Content::Known
        } else if text.lines().any(|line| Series::parse(line).is_some()) {
            Content::Unknown
        } else {
            Content::Nothing
        })
    }

    async fn text(&self) -> Result<String, Fault> {
        let pages = self.0.iter().map(|(_, page)| transport::get(&**page, ""));
        let pages = futures_util::future::try_join_all(pages).await?;
        Ok(String::from_utf8_lossy(&pages.join(&b'\n')).into_owned())
    }

    async fn read(&self) -> Result<Reading, Fault> {
        Ok(Reading::of(&self.text().await?))
    }
}

/// The series that a page holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Known,
    Unknown,
    Nothing,
}

async fn promptly<T>(read: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    let late = |_| Err(Fault::new(FaultKind::Timeout, format!("no answer within {READ_TIMEOUT:?}")));
    tokio::time::timeout(READ_TIMEOUT, read).await.unwrap_or_else(late)
}

/// Has a thread and a runtime of its own, so that neither reading nor parsing a page delays the load.
pub struct Scraper {
    stop: DropGuard,
    finished: oneshot::Receiver<()>,
}

impl Scraper {
    /// Returns once the counters' values from before the step are known. `None` if no thread could be had.
    pub async fn start(
        source: Source,
        clock: Clock,
        keep: impl FnMut(ServerSample) + Send + 'static,
    ) -> Option<Self> {
        let (stop, (ready, is_ready), (finish, finished)) =
            (CancellationToken::new(), oneshot::channel(), oneshot::channel());
        let scraper = Self { stop: stop.clone().drop_guard(), finished };
        let work = move || {
            if let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() {
                runtime.block_on(watch(&source, clock, ready, &stop, keep));
                let _ = finish.send(());
            }
        };
        std::thread::Builder::new().name("server-metrics".into()).spawn(work).ok()?;
        is_ready.await.ok().map(|()| scraper)
    }

    pub async fn finish(self) {
        drop(self.stop);
        let _ = self.finished.await;
    }
}

/// A reading that fails leaves a gap and nothing else.
async fn watch(
    source: &Source,
    clock: Clock,
    ready: oneshot::Sender<()>,
    stop: &CancellationToken,
    mut keep: impl FnMut(ServerSample),
) {
    let mut counters = Counters::since(promptly(source.read()).await.ok());
    let _ = ready.send(());
    let mut note = |reading: Result<Reading, Fault>, is_idle: bool| {
        let Ok(reading) = reading else { return };
        let (at_us, nothing) = (clock.now(), ServerSample::default());
        let mut sample = counters.sample(reading);
        if is_idle {
            sample = ServerSample { queued: None, running: None, kv_use: None, ..sample };
        }
        if sample != nothing {
            keep(ServerSample { at_us, ..sample });
        }
    };
    let during_the_step = async {
        tokio::time::sleep(FIRST_PAUSE).await;
        loop {
            note(source.read().await, false);
            tokio::time::sleep(PAUSE).await;
        }
    };
    stop.run_until_cancelled(during_the_step).await;
    // It completes the counters. Its gauges would only say that the step is over.
    note(promptly(source.read()).await, true);
}
