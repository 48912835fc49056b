//! The head of a GGUF file: its metadata, and where its tensors lie.

use std::collections::HashMap;
use std::io::Cursor;
use std::path::Path;

use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::Content;
use kernels::Format;

use super::metadata::Metadata;
use crate::model::stored::StoredTensor;

/// GGML's names for its types, by their numbers. Those that it has retired are empty.
#[rustfmt::skip]
const TYPE_NAMES: [&str; 41] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K",
    "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32",
    "I64", "F64", "IQ1_M", "BF16", "", "", "", "TQ1_0", "TQ2_0", "", "", "", "MXFP4", "NVFP4",
];

pub struct Header {
    pub metadata: Metadata,
    pub tensors: HashMap<String, StoredTensor>,
}

pub enum Unreadable {
    /// Damaged, or cut short.
    Incomplete(String),
    Unsupported(String),
}

impl Header {
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, Unreadable> {
        let content = Content::read(&mut Cursor::new(bytes)).map_err(|error| {
            // candle gives a type that it does not know in words only, and may add a backtrace.
            let error = error.to_string().lines().next().unwrap_or_default().to_owned();
            match error.strip_prefix("unknown dtype for tensor ") {
                Some(number) => {
                    let name = number.parse().ok().and_then(|number: usize| TYPE_NAMES.get(number));
                    unsupported(name.filter(|name| !name.is_empty()).unwrap_or(&number))
                }
                None => Unreadable::Incomplete(format!(
                    "it is not a whole GGUF file ({error}); for safetensors, give their folder"
                )),
            }
        })?;
        let mut tensors = HashMap::new();
        for (name, info) in content.tensor_infos {
            let (start, shape) =
                (content.tensor_data_offset.saturating_add(info.offset), info.shape.into_dims());
            tensors.insert(
                name,
                StoredTensor { path: path.to_owned(), start, format: format(info.ggml_dtype)?, shape },
            );
        }
        Ok(Self { metadata: Metadata(content.metadata), tensors })
    }
}

fn format(kind: GgmlDType) -> Result<Format, Unreadable> {
    Ok(match kind {
        GgmlDType::F32 => Format::F32,
        GgmlDType::F16 => Format::F16,
        GgmlDType::BF16 => Format::Bf16,
        GgmlDType::Q8_0 => Format::Q8_0,
        GgmlDType::Q4_0 => Format::Q4_0,
        GgmlDType::Q4_1 => Format::Q4_1,
        GgmlDType::Q5_0 => Format::Q5_0,
        GgmlDType::Q5_1 => Format::Q5_1,
        GgmlDType::Q4K => Format::Q4K,
        GgmlDType::Q5K => Format::Q5K,
        GgmlDType::Q6K => Format::Q6K,
        other => return Err(unsupported(&format!("{other:?}").replace('K', "_K"))),
    })
}

fn unsupported(kind: &str) -> Unreadable {
    Unreadable::Unsupported(format!(
        "it has tensors of type {kind}; the engine runs F32, F16, BF16, Q8_0, Q6_K, Q5_K, Q5_0, Q5_1, Q4_K, Q4_0 \
         and Q4_1, so take a file such as Q4_K_M"
    ))
}
