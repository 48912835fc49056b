//! Stands in for the engine in the client-only build.

use crate::data::exit::{Failure, Result};

#[derive(clap::Args)]
pub struct EngineFlags {
    #[arg(hide = true, allow_hyphen_values = true, trailing_var_arg = true)]
    _ignored: Vec<String>,
}

fn absent() -> Failure {
    Failure::usage(
        "this build of llmbench has no engine; name a server with --url or --serve, or install the full build",
    )
}

pub fn serve(_flags: EngineFlags, _announce: fn(String) -> String) -> Result<()> {
    Err(absent())
}

pub async fn fetch_model_for(_arguments: &[&str]) -> Result<()> {
    Err(absent())
}
