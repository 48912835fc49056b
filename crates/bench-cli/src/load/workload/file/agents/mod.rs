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
pub use call::{fields_of, moment, take_id};
pub use gather::{Gatherer, is_model_call, records_in};
pub use layouts::{DURATION, FAILURE, KIND, Layout};
pub use paths::{select, tree};
