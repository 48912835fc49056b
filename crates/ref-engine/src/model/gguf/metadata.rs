//! The keys and values at the head of a GGUF file.

use std::collections::HashMap;

use candle_core::quantized::gguf_file::Value;

pub struct Metadata(pub HashMap<String, Value>);

impl Metadata {
    pub fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_string().ok().map(String::as_str)
    }

    /// A whole number, or a flag as 0 or 1.
    pub fn count(&self, key: &str) -> Option<usize> {
        match self.0.get(key)? {
            Value::I32(value) => usize::try_from(*value).ok(),
            value => usize::try_from(value.to_u64().ok()?).ok(),
        }
    }

    pub fn number(&self, key: &str) -> Option<f32> {
        self.0.get(key)?.to_f32().ok()
    }

    /// Empty where the key is absent.
    pub fn list(&self, key: &str) -> &[Value] {
        self.0.get(key).and_then(|value| value.to_vec().ok()).map_or(&[], Vec::as_slice)
    }
}
