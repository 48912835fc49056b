//! What is asked: an endless or finite supply of conversations, in no protocol's terms.

mod blocks;
mod builder;
mod conversation;
mod corpus;
mod file;
#[cfg(test)]
mod file_tests;
mod lengths;
mod passages;
mod prefixes;
mod recent;
mod replay;
mod salt;
mod session;
mod source;
mod synthetic;
#[cfg(test)]
mod synthetic_tests;
mod words;

pub use builder::{PromptBuilder, ShardCursor};
pub use conversation::{CancelAt, Conversation, Conversations, History, Prompt};
pub use corpus::Corpus;
pub use file::{
    DatasetFormat, Datasets, LengthLimits, Opened, Order, ReadOptions, RowRules, TimeUnit, moment, open,
    read_logs,
};
pub use lengths::{BYTES_A_TOKEN, DEFAULT_INPUT_TOKENS, DEFAULT_OUTPUT_TOKENS};
pub use salt::SaltedRows;
pub use session::{Ready, Session};
pub use source::conversations;
pub use words::Words;
