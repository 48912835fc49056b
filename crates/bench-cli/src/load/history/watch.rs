//! Reads servers' own pages for a while.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::series::Gathered;
use crate::data::exit::{Failure, Result};
use crate::data::observed::Metrics;
use crate::data::units::unix_now;
use crate::load::protocol::Series;
use crate::load::transport::{self, Transport};

/// A long watch reads so often in all, and none more than once a second.
const MOST_READINGS: u32 = 2000;

/// Each page comes with its name. A reading that fails leaves a gap, unless it is the first.
pub async fn watch(
    pages: &[(String, Arc<dyn Transport>)],
    duration: Duration,
    models: &[String],
    stop: &CancellationToken,
) -> Result<Metrics> {
    let (mut gathered, began) = (Gathered::default(), tokio::time::Instant::now());
    let mut ticks = tokio::time::interval((duration / MOST_READINGS).max(Duration::from_secs(1)));
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
    while stop.run_until_cancelled(ticks.tick()).await.is_some_and(|tick| tick <= began + duration) {
        let (is_first, reads) = (
            gathered.is_empty(),
            pages.iter().map(async |(_, page)| (transport::get(&**page, "").await, unix_now())),
        );
        for ((name, _), (body, at)) in pages.iter().zip(futures_util::future::join_all(reads).await) {
            let body = match body {
                Err(fault) if is_first => {
                    return Err(Failure::cannot_measure(format!("cannot read {name}: {fault}")));
                }
                body => body.unwrap_or_default(),
            };
            for series in String::from_utf8_lossy(&body).lines().filter_map(Series::parse) {
                let labels = series
                    .labels()
                    .chain([("instance", &**name)])
                    .map(|(name, value)| (name.into(), value.into()));
                gathered.add(
                    &series.name,
                    labels.collect(),
                    [(at.cast_signed(), series.value)].into_iter(),
                )?;
            }
        }
        if gathered.is_empty() {
            return Err(Failure::cannot_measure(
                "the page holds no series of vLLM, SGLang or Dynamo; SGLang needs --enable-metrics",
            ));
        }
    }
    gathered.into_metrics(models)
}
