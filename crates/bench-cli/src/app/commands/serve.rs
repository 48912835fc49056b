//! `llmbench serve`: runs the reference engine.

use super::measure::make_room_for;
use crate::app::engine::{self, EngineFlags};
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
        engine::serve(self.flags).map(|()| Exit::Success)
    }
}
