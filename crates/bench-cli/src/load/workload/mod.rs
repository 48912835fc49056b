//! What is asked: an endless or finite supply of conversations, in no protocol's terms.

mod builder;
mod conversation;
mod corpus;
mod file;
#[cfg(test)]
mod file_tests;
mod recent;
mod replay;
mod source;
mod synthetic;
#[cfg(test)]
mod synthetic_tests;
mod words;

pub use builder::{PromptBuilder, ShardCursor};
pub use conversation::{Conversation, Conversations, DEFAULT_INPUT_TOKENS, DEFAULT_OUTPUT_TOKENS, Prompt};
pub use corpus::Corpus;
pub use file::{DatasetFormat, Datasets, LengthLimits, Order, ReadOptions, RowRules, TimeUnit};
pub use source::conversations;
pub use words::Words;
