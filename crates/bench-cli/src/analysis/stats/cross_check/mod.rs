//! Holds each figure against a second witness: counts against the text, the limit and the chunks, cache hits against
//! what could hit, and the server's metrics against the load that was sent. What is contradicted is struck out.

mod cache;
mod check;
mod counts;
mod disagreement;
mod metrics;
mod sent;
#[cfg(test)]
mod tests;

pub use cache::{CacheCounts, HitSource, NOTABLE_UNPLANNED_SHARE};
pub use check::{Checked, CrossCheck};
pub use counts::{CountCheck, MOST_BYTES_A_TOKEN};
pub use disagreement::{Disagreement, Subject};
