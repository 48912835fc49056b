//! Load tests for streaming LLM servers. The command line is the interface; `docs/architecture.md` maps the code.

mod analysis;
mod app;
mod data;
mod load;
mod report;

pub use app::main;
