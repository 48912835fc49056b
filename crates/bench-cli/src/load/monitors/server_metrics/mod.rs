//! Reads the server's Prometheus page while a step runs.

mod page;
mod reading;
#[cfg(test)]
mod tests;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::data::record::{Fault, FaultKind};
use crate::data::timeline::ServerSample;
use crate::load::clock::Clock;
use crate::load::protocol::{Quantity, Series};
use crate::load::transport::{self, Transport};
use page::Page;
pub use page::RANK_LABELS;
use reading::Reading;
use watch::Watch;

/// Soon enough that a short step has a sample too.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// From the end of one reading to the start of the next, so that a slow page is read less often.
const PAUSE: Duration = Duration::from_millis(500);
/// The most that a reading may delay the start or the end of a step.
const READ_TIMEOUT: Duration = Duration::from_secs(2);
/// A balancer hands these to different servers, whose counters then show a fall however short the step is.
const READINGS_BEFORE_A_STEP: usize = 3;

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
        let texts = promptly(self.texts()).await?;
        let pages: Vec<Page> = texts.iter().map(|text| Page::of(text)).collect();
        if pages
            .iter()
            .any(|page| page.sum(Quantity::Refreshes).is_some() && page.sum(Quantity::Running).is_none())
        {
            log::info!(
                "note: trtllm-serve publishes its queue and KV cache only with enable_iter_perf_stats."
            );
        }
        Ok(if pages.iter().any(|page| !page.is_empty()) {
            Content::Known
        } else if texts.iter().flat_map(|text| text.lines()).any(|line| Series::parse(line).is_some()) {
            Content::Unknown
        } else {
            Content::Nothing
        })
    }

    pub async fn texts(&self) -> Result<Vec<String>, Fault> {
        let pages = self.0.iter().map(|(_, page)| transport::get(&**page, ""));
        let pages = futures_util::future::try_join_all(pages).await?;
        Ok(pages.iter().map(|page| String::from_utf8_lossy(page).into_owned()).collect())
    }

    async fn read(&self, models: &[String]) -> Result<Vec<Page>, Fault> {
        Ok(self.texts().await?.iter().map(|text| Page::of(text).of_models(models)).collect())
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
    /// `models` are those that the step asks for.
    pub async fn start(
        source: Source,
        models: Vec<String>,
        clock: Clock,
        keep: impl FnMut(ServerSample) + Send + 'static,
    ) -> Option<Self> {
        let (stop, (ready, is_ready), (finish, finished)) =
            (CancellationToken::new(), oneshot::channel(), oneshot::channel());
        let scraper = Self { stop: stop.clone().drop_guard(), finished };
        let work = move || {
            if let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() {
                runtime.block_on(follow(&source, &models, clock, ready, &stop, keep));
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
async fn follow(
    source: &Source,
    models: &[String],
    clock: Clock,
    ready: oneshot::Sender<()>,
    stop: &CancellationToken,
    mut keep: impl FnMut(ServerSample),
) {
    let mut watches: Vec<Watch> = source.0.iter().map(|_| Watch::default()).collect();
    let before_the_step = async {
        for _ in 0..READINGS_BEFORE_A_STEP {
            let pages = source.read(models).await?;
            watches.iter_mut().zip(&pages).for_each(|(watch, page)| watch.before_the_step(page));
        }
        Ok(())
    };
    let _ = promptly(before_the_step).await;
    let _ = ready.send(());
    let mut note = |pages: Result<Vec<Page>, Fault>, read: fn(&mut Watch, &Page) -> Reading| {
        let Ok(pages) = pages else { return ServerSample::default() };
        let readings: Vec<Reading> =
            watches.iter_mut().zip(&pages).map(|(watch, page)| read(watch, page)).collect();
        let sample = reading::sample(&readings);
        if sample != ServerSample::default() {
            keep(ServerSample { at_us: clock.now(), ..sample });
        }
        sample
    };
    let during_the_step = async {
        tokio::time::sleep(FIRST_PAUSE).await;
        // A balancer deals readings out as it does requests, so more of them would only upset its turns.
        while !note(source.read(models).await, Watch::during_the_step).counters_fell {
            tokio::time::sleep(PAUSE).await;
        }
        std::future::pending::<()>().await
    };
    stop.run_until_cancelled(during_the_step).await;
    note(promptly(source.read(models)).await, Watch::after_the_step);
}
