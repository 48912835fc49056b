//! Runs a phase beside its monitors: the heartbeat, the reader of the server's metrics, and health checks.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::drive::Drive;
use super::run::run;
use super::step::PANICKED;
use crate::data::event::Event;
use crate::data::experiment::Experiment;
use crate::data::record::Phase;
use crate::data::server_notes::Software;
use crate::data::text;
use crate::data::timeline::ClientSample;
use crate::data::units::{MILLISECOND, Micros, to_ms};
use crate::load::monitors::server_metrics::Scraper;
use crate::load::monitors::stalls::StallLog;
use crate::load::monitors::{health, lateness};
use crate::load::workload::Conversations;

/// A busy machine takes less than this off a step now and then.
const LEAST_REPORTED_LOSS: Micros = 100 * MILLISECOND;

/// Drives a phase; a measured one gets its timeline. If one of its tasks panics, so does this, once the step's end
/// is recorded.
pub async fn watched(drive: Drive, conversations: Conversations) {
    let stalls = Arc::new(StallLog::default());
    if drive.phase == Phase::WarmUp {
        if let (_, Some(panic)) = run(drive, conversations, stalls).await {
            std::panic::resume_unwind(panic);
        }
        return;
    }
    let (clock, events, done) = (drive.clock, drive.events.clone(), CancellationToken::new());
    let scraper = match drive.endpoint.metrics.clone() {
        Some(source) => {
            let (events, workload) = (events.clone(), &drive.plan.workload);
            let own = workload.any(|part| part.mix.is_empty()).then_some(&drive.endpoint.plan.model);
            let mix = workload.parts().flat_map(|(_, part)| &part.mix);
            let models = mix.map(|weighted| &weighted.model).chain(own).cloned().collect();
            Scraper::start(source, models, clock, move |sample| events.emit(Event::Server(sample))).await
        }
        None => None,
    };
    let gpu_reader = drive.endpoint.gpus.as_ref().map(|gpus| {
        let events = events.clone();
        gpus.watch(clock, move |sample| events.emit(Event::Gpu(sample)))
    });
    let heartbeat = clock.is_real().then(|| {
        let (events, shard) = (events.clone(), drive.shard.tag());
        tokio::spawn(lateness::watch(clock, done.clone(), stalls.clone(), move |sample| {
            events.emit(Event::Client(ClientSample { shard, ..sample }))
        }))
    });
    if drive.plan.experiment == Some(Experiment::Injection) {
        check_health(&drive, &done);
    }
    let (mut end, mut panic) = run(drive, conversations, stalls).await;
    done.cancel();
    drop(gpu_reader);
    if let Some(heartbeat) = heartbeat
        && let Err(error) = heartbeat.await
    {
        end.stopped = Some(PANICKED.into());
        panic = panic.or(error.try_into_panic().ok());
    }
    if let Some(scraper) = scraper {
        scraper.finish().await;
    }
    if let Some(lost) = end.lost_to_stall_us.filter(|lost| *lost >= LEAST_REPORTED_LOSS) {
        let lost = text::milliseconds(to_ms(lost));
        log::info!(
            "warning: llmbench was stalled across the end of the step, so its last {lost} are left out."
        );
    }
    events.emit(Event::End(end));
    if let Some(panic) = panic {
        std::panic::resume_unwind(panic);
    }
}

/// Until `done`. A gateway may answer one of the two pages itself, so both are asked for.
fn check_health(drive: &Drive, done: &CancellationToken) {
    let endpoint = &drive.endpoint;
    // SGLang's health check generates a token.
    let own = (endpoint.notes.software != Some(Software::Sglang)).then_some("/health");
    let routes = own.into_iter().chain([endpoint.plan.dialect.route("/v1/models")]);
    for route in routes.filter(|_| !endpoint.plan.api.protocol().is_grpc()) {
        let (connection, events) = (endpoint.transport.connection(), drive.events.clone());
        let checks =
            health::check(connection, route.to_owned(), drive.clock, move |event| events.emit(event));
        tokio::spawn(done.clone().run_until_cancelled_owned(checks));
    }
}
