//! Datasets and traces. A file is checked in one pass before any load is sent.
//!
//! `open` and `syntax` find what kind of file it is; `lines`, `json`, `table` and `parquet` cut it into items;
//! `parse` and `agents` make rows of those, by `names` and `agents/layouts`;
//! `sample` keeps a dataset's rows, and `trace` a trace's. `log` keeps only the times, lengths and groups of a gateway's log.

mod agents;
mod datasets;
mod dates;
mod fields;
mod json;
mod lines;
mod log;
mod messages;
mod names;
mod open;
mod options;
mod parquet;
mod parquet_limits;
mod parse;
mod request;
mod row;
mod rules;
mod sample;
mod sort;
mod store;
mod syntax;
mod table;
mod times;
mod trace;

pub use datasets::{Datasets, Rows};
pub use log::{moment, read_logs};
pub use open::{Opened, open};
pub use options::{DatasetFormat, Order, ReadOptions, TimeUnit};
pub use row::{Input, Output, Row, RowTurn, Sharing, stable_hash};
pub use rules::{LengthLimits, RowRules};
pub use trace::TraceCursor;
