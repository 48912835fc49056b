//! A run in the forms that other tools read.

pub mod otlp;
mod parquet;
pub mod requests;
mod rows;
