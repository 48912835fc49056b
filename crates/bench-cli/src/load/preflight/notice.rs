//! Says what the preflight is waiting for, so that a slow server does not look like a hung llmbench.

use std::time::Duration;

/// A sound server has answered by then.
const QUIET_WAIT: Duration = Duration::from_secs(3);

pub async fn if_slow<T>(notice: String, work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    if let Ok(done) = tokio::time::timeout(QUIET_WAIT, &mut work).await {
        return done;
    }
    log::info!("{notice}");
    work.await
}
