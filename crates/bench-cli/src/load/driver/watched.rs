//! A phase with its instruments: the heartbeat, and the reader of the server's metrics.

use tokio_util::sync::CancellationToken;

use super::Drive;
use crate::data::record::Phase;
use crate::data::timeline::{ClientSample, Event};
use crate::load::monitors::lateness;
use crate::load::monitors::server_metrics::Scraper;
use crate::load::workload::Conversations;

/// Drives a phase; a measured one gets its timeline.
pub async fn watched(drive: Drive, conversations: Conversations) {
    if drive.phase == Phase::WarmUp {
        drive.run(conversations).await;
        return;
    }
    let (clock, inbox, done) = (drive.clock, drive.inbox.clone(), CancellationToken::new());
    let scraper = match drive.endpoint.metrics.clone() {
        Some(source) => {
            let inbox = inbox.clone();
            Scraper::start(source, clock, move |sample| inbox.lock().events.push(Event::Server(sample))).await
        }
        None => None,
    };
    let heartbeat = clock.is_real().then(|| {
        let (inbox, shard) = (inbox.clone(), drive.shard.tag());
        tokio::spawn(lateness::watch(clock, done.clone(), move |sample| {
            inbox.lock().events.push(Event::Client(ClientSample { shard, ..sample }))
        }))
    });
    let end = drive.run(conversations).await;
    done.cancel();
    if let Some(heartbeat) = heartbeat {
        let _ = heartbeat.await;
    }
    if let Some(scraper) = scraper {
        scraper.finish().await;
    }
    inbox.lock().events.push(Event::End(end));
}
