//! Starts the servers that targets name, and connects to them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::app::{engine, hub, terminal};
use crate::data::exit::{Exit, Failure, Result};
use crate::data::secrets;
use crate::load::address::Address;
use crate::load::clock::Clock;
use crate::load::endpoint::Endpoint;
use crate::load::location::Location;
use crate::load::monitors::gpu::GpuChoice;
use crate::load::monitors::server_metrics::Source;
use crate::load::preflight::Needs;
use crate::load::process::{self, Process};
use crate::load::target::TargetSpec;
use crate::load::tokenizer::Tokenizer;

/// The servers in use. Targets at one location share a process, and dropping this ends them all.
#[derive(Default)]
pub struct Servers(Vec<(Location, Address, Option<Process>)>);

impl Servers {
    pub async fn connect(&mut self, spec: &TargetSpec, needs: Needs, clock: Clock) -> Result<Endpoint> {
        let tokenizer = match &spec.tokenizer {
            Some(name) => Some(Arc::new(load_tokenizer(name).await?)),
            None => None,
        };
        let gpus = match &spec.gpus {
            Some(choice) => Some(choice.open().await?),
            None => None,
        };
        let mut endpoint = self.start_and_connect(spec, tokenizer.clone(), needs, clock).await?;
        for address in &spec.replicas {
            let own = TargetSpec { location: Location::Url(address.clone()), ..spec.clone() };
            let replica = self.start_and_connect(&own, tokenizer.clone(), needs, clock).await;
            let replica = replica.map_err(|failure| failure.within(format!("the replica {address}")))?;
            let [first, this] =
                [&endpoint, &replica].map(|known| format!("{} over {}", known.plan.model, known.plan.api));
            if first != this {
                terminal::say(&format!(
                    "warning: {address} serves {this}, and {} serves {first}.",
                    endpoint.plan.url
                ));
            }
            endpoint.add_replica(replica);
        }
        if spec.gpus.as_ref().is_some_and(GpuChoice::is_local) && !endpoint.plan.is_on_this_machine() {
            terminal::say(
                "warning: --gpu-metrics nvml reads this machine's cards, and the server may be on another.",
            );
        }
        endpoint.gpus = gpus;
        endpoint.plan.metrics_url = endpoint.metrics.as_ref().map(Source::url);
        Ok(endpoint)
    }

    /// Starts the server at the spec's location if need be, and runs its preflight.
    async fn start_and_connect(
        &mut self,
        spec: &TargetSpec,
        tokenizer: Option<Arc<Tokenizer>>,
        needs: Needs,
        clock: Clock,
    ) -> Result<Endpoint> {
        let place = match self.0.iter().position(|(location, ..)| *location == spec.location) {
            Some(place) => place,
            None => {
                let (address, process) = launch(&spec.location).await?;
                self.0.push((spec.location.clone(), address, process));
                self.0.len() - 1
            }
        };
        let (_, address, process) = &mut self.0[place];
        spec.connect(address, process.as_mut(), tokenizer, needs, clock).await
    }

    /// Ends every server but the one at `location`.
    pub fn keep_only(&mut self, location: &Location) {
        self.0.retain(|(known, ..)| known == location);
    }

    /// Describes each started server that has died.
    pub async fn deaths(&mut self) -> Vec<String> {
        let mut deaths = Vec::new();
        for process in self.0.iter_mut().filter_map(|(.., process)| process.as_mut()) {
            if let Some(status) = process.exit_status().filter(|status| !status.success()) {
                deaths.push(format!("the server {}", process.exit_report(status).await));
            }
        }
        deaths
    }
}

/// Takes a `tokenizer.json`, a folder that holds one, or a model's name on the hub.
async fn load_tokenizer(name: &str) -> Result<Tokenizer> {
    Tokenizer::read(&match Path::new(name) {
        folder if folder.is_dir() => folder.join("tokenizer.json"),
        file if file.exists() || !hub::is_name(name) => PathBuf::from(file),
        _ => hub::tokenizer(name).await.map_err(|failure| failure.within("--tokenizer"))?,
    })
}

async fn launch(location: &Location) -> Result<(Address, Option<Process>)> {
    match location {
        Location::Url(address) => Ok((address.clone(), None)),
        Location::Command { command, address, directory } => {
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
            terminal::say(&format!("Starting: {}", secrets::scrub_command(&command)));
            let mut process = Process::shell(&command, directory.as_deref())?;
            process.port = address.is_loopback().then(|| address.port());
            Ok((address, Some(process)))
        }
        Location::Bundled { .. } => {
            let arguments = location.serve_arguments();
            engine::fetch_model_for(&arguments).await?;
            terminal::say(&format!(
                "Starting the bundled engine: {}",
                location.command().unwrap_or_default()
            ));
            let (address, process) = start_own(&[&arguments[..], &["--port", "0"]].concat()).await?;
            Ok((address, Some(process)))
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
                message: format!("the bundled server {}", process.exit_report(status).await),
            });
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
