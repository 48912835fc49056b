//! Fetches the model and runs the engine.

use std::path::{Path, PathBuf};

use clap::Parser;
use ref_engine::ServeOptions;

use crate::app::commands::measure;
use crate::app::hub;
use crate::data::exit::{Exit, Failure, Result};

#[derive(Parser)]
#[command(after_help = "\
Examples:
  llmbench serve
  llmbench serve --model builtin:tiny --port 9000 --slots 4")]
pub struct Serve {
    #[command(flatten)]
    options: ServeOptions,
}

impl Serve {
    pub fn execute(self) -> Result<Exit> {
        measure::make_room_for(0)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime =
            runtime.map_err(|error| Failure::cannot_measure(format!("cannot start the runtime: {error}")))?;
        let downloaded = runtime.block_on(fetch(&self.options.model))?;
        drop(runtime);
        ref_engine::serve(self.options, downloaded).map(|()| Exit::Success).map_err(|error| Failure {
            exit: if error.is_usage() { Exit::Usage } else { Exit::CannotMeasure },
            message: error.to_string(),
        })
    }
}

/// Checks the arguments of a child engine and downloads its model, here where the progress bar can be seen.
pub async fn fetch_model_for(arguments: &[&str]) -> Result<()> {
    let serve = Serve::try_parse_from(arguments)
        .map_err(|error| Failure::usage(crate::app::cli::complaint(&error)).within("--engine"))?;
    fetch(&serve.options.model).await.map(drop)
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
