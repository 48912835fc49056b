//! Fetches the model and runs the engine.

use std::path::{Path, PathBuf};

use clap::Parser;
use ref_engine::{Downloaded, ServeOptions};

use crate::app::{cli, hub};
use crate::data::exit::{Exit, Failure, Result};

#[derive(Parser)]
pub struct EngineFlags {
    #[command(flatten)]
    options: ServeOptions,
}

/// `announce` words the line that says where it listens.
pub fn serve(EngineFlags { options }: EngineFlags, announce: fn(String) -> String) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime =
        runtime.map_err(|error| Failure::cannot_measure(format!("cannot start the runtime: {error}")))?;
    let downloaded = runtime.block_on(fetch_all(&options))?;
    drop(runtime);
    ref_engine::serve(options, downloaded, announce).map_err(|error| Failure {
        exit: if error.is_usage() { Exit::Usage } else { Exit::CannotMeasure },
        message: error.to_string(),
    })
}

/// Checks the arguments of a child engine and downloads its model, here where the progress bar can be seen.
pub async fn fetch_model_for(arguments: &[&str]) -> Result<()> {
    let flags = EngineFlags::try_parse_from(arguments)
        .map_err(|error| Failure::usage(cli::error_message(&error)).within("--engine"))?;
    fetch_all(&flags.options).await.map(drop)
}

async fn fetch_all(options: &ServeOptions) -> Result<Downloaded> {
    let model = fetch(&options.model).await?;
    let draft = match &options.drafts.draft_model {
        Some(name) => fetch(name).await?,
        None => None,
    };
    Ok(Downloaded { model, draft })
}

async fn fetch(model: &str) -> Result<Option<PathBuf>> {
    if Path::new(model).exists() || !hub::is_name(model) {
        return Ok(None);
    }
    hub::model(model).await.map(Some).map_err(|failure| Failure {
        message: format!("{failure}\nWith no download, --model builtin:tiny works, and so does --model with a local folder."),
        ..failure
    })
}
