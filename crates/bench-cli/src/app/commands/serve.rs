//! `llmbench serve`: runs the reference engine.

use crate::app::engine::{self, EngineFlags};
use crate::app::open_files::make_room_for;
use crate::app::terminal;
use crate::data::exit::{Exit, Result};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench serve
  llmbench serve --model builtin:tiny --port 9000 --slots 4")]
pub struct Serve {
    #[command(flatten)]
    flags: EngineFlags,
}

impl Serve {
    pub fn execute(self) -> Result<Exit> {
        make_room_for(0)?;
        let announce = |url: String| match terminal::wants_json() {
            true => format!("{}", serde_json::json!({"url": url})),
            false => format!("listening on {url}"),
        };
        engine::serve(self.flags, announce).map(|()| Exit::Success)
    }
}
