//! Where the readings come from, and the thread that takes them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::dcgm::Pages;
use super::nvml::Nvml;
use crate::data::api::Api;
use crate::data::exit::{Failure, Result};
use crate::data::gpu::GpuSample;
use crate::load::address::Address;
use crate::load::clock::Clock;
use crate::load::protocol::METRICS_PATH;
use crate::load::transport::http::{Http, Options};
use crate::load::transport::{self, Transport};

const FLAG: &str = "--gpu-metrics";
/// It bounds the error in when a reading was new.
const PAUSE: Duration = Duration::from_millis(200);

/// What the flags ask for.
#[derive(Clone, PartialEq)]
pub struct GpuChoice {
    /// Absent for NVML.
    exporter: Option<Address>,
    /// Empty for all.
    cards: Vec<u32>,
}

#[derive(Clone)]
enum Source {
    Nvml(Arc<Nvml>),
    Exporter(Arc<dyn Transport>),
}

/// Cards that have answered once.
#[derive(Clone)]
pub struct Gpus {
    source: Source,
    cards: Vec<u32>,
}

impl GpuChoice {
    pub fn parse(flag: &str, cards: &[u32]) -> Result<Self> {
        let exporter =
            (!flag.eq_ignore_ascii_case("nvml")).then(|| Address::of_page(flag, FLAG, METRICS_PATH));
        Ok(Self { exporter: exporter.transpose()?, cards: cards.iter().copied().sorted().dedup().collect() })
    }

    pub fn is_local(&self) -> bool {
        self.exporter.is_none()
    }

    /// Fails unless the cards can be read, before time is spent on load.
    pub async fn open(&self) -> Result<Gpus> {
        let fail = |cause: String| Failure::cannot_measure(format!("{FLAG}: {cause}"));
        let (source, name) = match &self.exporter {
            Some(page) => {
                let http = Http::new(page.clone(), Options::default(), None, Api::default())?;
                (Source::Exporter(Arc::new(http)), page.to_string())
            }
            None => {
                let advice = "For another machine's cards, give the URL of its DCGM exporter";
                let nvml = Nvml::load().map_err(|cause| fail(format!("{cause}. {advice}")))?;
                (Source::Nvml(Arc::new(nvml)), "NVML".to_owned())
            }
        };
        let mut gpus = Gpus { source, cards: Vec::new() };
        let found =
            gpus.read(&mut Pages::default()).await.map_err(|cause| fail(format!("{name}: {cause}")))?;
        let all = found.keys().join(", ");
        if found.is_empty() {
            return Err(fail(format!(
                "{name} reports no card; a DCGM exporter usually listens on port 9400"
            )));
        }
        if let Some(absent) = self.cards.iter().find(|card| !found.contains_key(card)) {
            return Err(Failure::usage(format!("--gpus: {name} has no card {absent}, only {all}")));
        }
        gpus.cards = if self.cards.is_empty() { found.into_keys().collect() } else { self.cards.clone() };
        let hint =
            if self.cards.is_empty() && gpus.cards.len() > 1 { "; --gpus picks the server's" } else { "" };
        log::info!("GPU metrics: {name}, card {}{hint}", gpus.cards.iter().join(", "));
        Ok(gpus)
    }
}

impl Gpus {
    async fn read(&self, pages: &mut Pages) -> Result<BTreeMap<u32, GpuSample>, String> {
        let is_wanted = |card: u32| self.cards.is_empty() || self.cards.contains(&card);
        match &self.source {
            Source::Nvml(nvml) => Ok(nvml.read(is_wanted)),
            Source::Exporter(page) => {
                let page = transport::get(&**page, "").await.map_err(|fault| fault.to_string())?;
                let mut cards = pages.read(&String::from_utf8_lossy(&page));
                cards.retain(|card, _| is_wanted(*card));
                Ok(cards)
            }
        }
    }

    /// Reads on a thread of its own, since a call to the driver can block. Nothing ever waits for that thread.
    pub fn watch(&self, clock: Clock, keep: impl Fn(GpuSample) + Send + 'static) -> GpuReader {
        let (gpus, stop) = (self.clone(), CancellationToken::new());
        let reader = GpuReader { _stop: stop.clone().drop_guard() };
        let work = move || {
            let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() else {
                return;
            };
            runtime.block_on(stop.run_until_cancelled(async {
                let mut pages = Pages::default();
                loop {
                    // A reading that fails, or lacks a card, leaves a gap.
                    let cards: Vec<GpuSample> =
                        gpus.read(&mut pages).await.unwrap_or_default().into_values().collect();
                    let whole = GpuSample::of_all(&cards).filter(|_| cards.len() == gpus.cards.len());
                    if let Some(sample) = whole.filter(|_| !stop.is_cancelled()) {
                        keep(GpuSample { at_us: clock.now(), ..sample });
                    }
                    tokio::time::sleep(PAUSE).await;
                }
            }));
        };
        let _ = std::thread::Builder::new().name("gpu-metrics".into()).spawn(work);
        reader
    }
}

/// The readings end when it is dropped.
pub struct GpuReader {
    _stop: DropGuard,
}
