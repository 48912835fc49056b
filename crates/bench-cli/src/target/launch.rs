//! Starts the server that a target names, if it names one.

use std::path::PathBuf;
use std::time::Duration;

use super::Address;
use super::process::{self, Process};
use crate::exit::{Exit, Failure, Result};
use crate::{progress, secrets};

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
            Self::Command { command, .. } => Some(secrets::redact(command)),
            Self::Bundled { .. } => {
                shlex::try_join(["llmbench"].into_iter().chain(self.serve_arguments())).ok()
            }
        }
    }

    fn serve_arguments(&self) -> Vec<&str> {
        let Self::Bundled { model, arguments } = self else { return Vec::new() };
        let model = model.iter().flat_map(|model| ["--model", model]);
        ["serve"].into_iter().chain(model).chain(arguments.iter().map(String::as_str)).collect()
    }

    pub async fn launch(&self) -> Result<(Address, Option<Process>)> {
        match self {
            Self::Url(address) => Ok((address.clone(), None)),
            Self::Command { command, address, directory } => {
                let address = match address {
                    Some(address) => address.clone(),
                    None => Address::parse(&format!("127.0.0.1:{}", process::free_port()?))?,
                };
                if address.is_loopback() && process::is_listening(address.port()) {
                    return Err(Failure::cannot_measure(format!(
                        "something already listens at {address}, and would be measured in place of --serve's server; \
                         stop it, or put {{port}} in --serve and leave --url out"
                    )));
                }
                let command = command.replace("{port}", &address.port().to_string());
                progress::say(&format!("Starting: {command}"));
                let mut process = Process::shell(&command, directory.as_deref())?;
                process.port = address.is_loopback().then(|| address.port());
                Ok((address, Some(process)))
            }
            Self::Bundled { .. } => {
                let arguments = self.serve_arguments();
                crate::commands::serve::fetch_model_for(&arguments).await?;
                progress::say(&format!(
                    "Starting the bundled engine: {}",
                    self.command().unwrap_or_default()
                ));
                let (address, process) = start_own(&[&arguments[..], &["--port", "0"]].concat()).await?;
                Ok((address, Some(process)))
            }
        }
    }
}

/// Runs this binary as a server, and waits for the line that tells its address.
pub async fn start_own(arguments: &[&str]) -> Result<(Address, Process)> {
    let binary = std::env::current_exe()
        .map_err(|error| Failure::cannot_measure(format!("cannot find llmbench's own binary: {error}")))?;
    let command: Vec<String> =
        [&*binary.to_string_lossy()].iter().chain(arguments).map(|word| word.to_string()).collect();
    let mut process = Process::start(&command, None, true)?;
    loop {
        if let Some(url) = process.output().iter().find_map(|line| line.strip_prefix("listening on ")) {
            return Ok((Address::parse(url)?, process));
        }
        if let Some(status) = process.exit_status() {
            let exit =
                if status.code() == Some(Exit::Usage as i32) { Exit::Usage } else { Exit::CannotMeasure };
            return Err(Failure {
                exit,
                message: format!("the bundled server {}", process.obituary(status).await),
            });
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
