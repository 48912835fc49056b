//! The sessions of agents: requests that wait for each other, and then for a recorded pause.

mod bailian;
mod call;
mod gather;
mod layouts;
mod paths;
mod sessions;
mod timeline;
mod weka;

pub use bailian::Chats;
pub use gather::Gatherer;
