//! Matrix products in integers: `words` for Q8_0 and floats, `low_bit` for the smaller formats.

mod activations;
pub(crate) mod cuda;
mod low_bit;
mod pack;
mod product;
mod rounding;
#[cfg(test)]
mod tests;
mod words;

pub use activations::Activations;
pub use pack::PackedMatrix;
pub use product::Write;
pub use rounding::MAX_COLUMNS;
