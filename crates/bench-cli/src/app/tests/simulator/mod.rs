//! Seeded servers with faults to switch on, behind the production driver and on a paused clock.

mod engine;
pub mod profile;
mod wire;

pub use profile::{Injected, Profile};
pub use wire::Server;

pub fn on_a_paused_clock<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(work)
}
