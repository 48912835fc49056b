//! The lengths that are assumed where nothing states one.

pub const DEFAULT_INPUT_TOKENS: u32 = 256;
pub const DEFAULT_OUTPUT_TOKENS: u32 = 128;
/// English text under common tokenizers.
pub const BYTES_A_TOKEN: usize = 4;
