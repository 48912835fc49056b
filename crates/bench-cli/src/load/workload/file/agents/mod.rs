//! The sessions of agents: requests that wait for each other, and then for a recorded pause.

mod bailian;
mod gather;
mod mlperf;
mod otel;
mod timeline;
mod tracelab;
mod weka;

pub use bailian::Chats;
pub use gather::Gatherer;
