//! Between text and tokens.

mod detokenizer;
mod stop;
mod template;
mod tokenizer;
pub mod words;

pub use detokenizer::Detokenizer;
pub use stop::StopStrings;
pub use template::{ChatTemplate, Message};
pub use tokenizer::Tokenizer;
