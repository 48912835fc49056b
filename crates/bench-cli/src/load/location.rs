//! Where a target is: at a URL, or behind a command that starts it.

use std::path::PathBuf;

use crate::data::secrets;
use crate::load::address::Address;

#[derive(Clone, PartialEq)]
pub enum Location {
    /// A server that is already running.
    Url(Address),
    /// A shell command with `{port}` in it, or one that will listen at `address`.
    Command { command: String, address: Option<Address>, directory: Option<PathBuf> },
    /// The reference engine, with arguments for `llmbench serve`.
    Bundled { model: Option<String>, arguments: Vec<String> },
}

impl Location {
    /// The command as it may be shown and saved.
    pub fn command(&self) -> Option<String> {
        match self {
            Self::Url(_) => None,
            Self::Command { command, .. } => Some(secrets::scrub_command(command)),
            Self::Bundled { .. } => {
                let command = shlex::try_join(["llmbench"].into_iter().chain(self.serve_arguments()));
                command.ok().as_deref().map(secrets::scrub_command)
            }
        }
    }

    pub fn serve_arguments(&self) -> Vec<&str> {
        let Self::Bundled { model, arguments } = self else { return Vec::new() };
        let model = model.iter().flat_map(|model| ["--model", model]);
        ["serve"].into_iter().chain(model).chain(arguments.iter().map(String::as_str)).collect()
    }
}
