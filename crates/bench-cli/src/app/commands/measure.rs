//! What every command that sends load begins and ends with.

use std::path::Path;

use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::analysis::run::Run;
use crate::app::otlp::Exporter;
use crate::app::planner::{DraftPlan, Recording};
use crate::app::servers::Servers;
use crate::app::session::Session;
use crate::app::{cli, commit, panel, terminal};
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::Folder;
use crate::data::plan::Plan;
use crate::data::secrets;
use crate::load::clock::Clock;
use crate::load::endpoint::Endpoint;
use crate::load::read_batching;
use crate::load::workload::Datasets;
use crate::report::{self, Colour, Format};

/// The surroundings of a measurement. Dropping it ends the servers that were started.
pub struct Context {
    pub clock: Clock,
    /// Cancelled by Ctrl-C, SIGTERM or SIGHUP.
    pub interrupt: CancellationToken,
    pub servers: Servers,
    /// Those of every draft that was connected.
    datasets: Datasets,
    /// That of the last one.
    recording: Recording,
}

/// Runs `work` on this thread, with a worker for each core behind it.
pub fn with_context<T>(work: impl AsyncFnOnce(&mut Context) -> Result<T>) -> Result<T> {
    let workers = start_workers()
        .map_err(|error| Failure::cannot_measure(format!("cannot start the runtime: {error}")))?;
    workers.block_on(async {
        let mut context = Context {
            clock: Clock::real(),
            interrupt: on_signals()?,
            servers: Servers::default(),
            datasets: Datasets::default(),
            recording: Recording::default(),
        };
        work(&mut context).await
    })
}

/// The workers last as long as the process, so that a name lookup that hangs cannot hold up the exit.
fn start_workers() -> std::io::Result<Handle> {
    // With one core there is no work to steal, and the plain scheduler costs less for each token.
    let has_one_core = std::thread::available_parallelism().is_ok_and(|cores| cores.get() == 1);
    let mut builder = if has_one_core { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    if has_one_core {
        builder.on_thread_park(read_batching::pause_before_parking);
    }
    let runtime = builder.enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

fn on_signals() -> Result<CancellationToken> {
    let listen = |kind| {
        signal(kind).map_err(|error| Failure::cannot_measure(format!("cannot listen for signals: {error}")))
    };
    // With a handler, a file that outgrows its limit is a write error like a full disk, not the end of the process.
    drop(listen(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?);
    let interrupt = CancellationToken::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let (mut signals, interrupt) = (listen(kind)?, interrupt.clone());
        tokio::spawn(async move {
            signals.recv().await;
            interrupt.cancel();
            // One press can arrive twice, from the terminal and from a parent; a later one means "now".
            let pressed = std::time::Instant::now();
            while signals.recv().await.is_some() {
                if pressed.elapsed().as_millis() > 500 {
                    panel::erase_now();
                    std::process::exit(Exit::Interrupted as i32);
                }
            }
        });
    }
    // Under `nohup` the run is meant to outlive its terminal. A closing terminal may send several, so none means "now".
    if !is_ignored(libc::SIGHUP) {
        let (mut hang_ups, interrupt) = (listen(SignalKind::hangup())?, interrupt.clone());
        tokio::spawn(async move {
            hang_ups.recv().await;
            interrupt.cancel();
        });
    }
    Ok(interrupt)
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: the struct holds only integers and a nullable function pointer, for which zero is a valid value.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    // SAFETY: without a new action the call changes nothing, and it writes only to `action`, which outlives it.
    let result = unsafe { libc::sigaction(signal, std::ptr::null(), &raw mut action) };
    result == 0 && action.sa_sigaction == libc::SIG_IGN
}

/// Raises the limit on open files as far as allowed, and refuses a load that would still run into it.
pub fn make_room_for(connections: u64) -> Result<()> {
    const OWN_USE: u64 = 64;
    const USUAL_MOST: u64 = 16_384;
    // macOS reports no hard limit, and refuses a soft one above its own.
    const FALLBACKS: [u64; 2] = [1 << 20, 10_240];
    let limit = getrlimit(Resource::Nofile);
    let raise = |to: &u64| {
        setrlimit(Resource::Nofile, rustix::process::Rlimit { current: Some(*to), ..limit }).is_ok()
    };
    let current = limit.current.unwrap_or(u64::MAX);
    let allowed =
        limit.maximum.into_iter().chain(FALLBACKS).filter(|to| *to > current).find(raise).unwrap_or(current);
    if connections + OWN_USE > allowed {
        return Err(Failure::usage(format!(
            "{connections} connections need {} open files, and this process may have {allowed}; raise the hard limit (ulimit -Hn)",
            connections + OWN_USE
        )));
    }
    // Linux stalls a threaded process for milliseconds each time its table of descriptors doubles. Taking a
    // high number once grows the table now, and not in the middle of a step.
    let highest = (connections + OWN_USE).max(USUAL_MOST).min(allowed) - 1;
    drop(rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), highest.try_into().unwrap_or(0)));
    Ok(())
}

/// Ends a session: its last export, its `run.json` and its report.
pub fn save(session: &mut Session, is_complete: bool) -> Result<()> {
    session.exporter = None;
    session.run.header.complete = is_complete;
    session.save()?;
    let Some(folder) = &session.folder else { return Ok(()) };
    folder.documents.save_report(&report::render(&session.run, Format::Html, Colour::Off))
}

impl Context {
    /// Starts and probes every target of the draft, and settles the defaults that depend on them.
    pub async fn connect(&mut self, draft: &mut DraftPlan) -> Result<Vec<Endpoint>> {
        let mut endpoints = Vec::new();
        for target in 0..draft.targets.len() {
            endpoints.push(self.connect_to(draft, target).await?);
        }
        draft.fill_defaults(&endpoints);
        draft.check_fit(&endpoints)?;
        Ok(endpoints)
    }

    /// Starts and probes one target of the draft.
    pub async fn connect_to(&mut self, draft: &DraftPlan, target: usize) -> Result<Endpoint> {
        make_room_for(draft.most_connections())?;
        self.datasets.extend(&draft.datasets);
        self.recording = draft.recording.clone();
        let connecting = self.servers.connect(&draft.targets[target], draft.needs(target), self.clock);
        let endpoint =
            self.interrupt.run_until_cancelled(connecting).await.ok_or_else(Failure::interrupted)??;
        let plan = &endpoint.plan;
        terminal::say(&format!("Target: {} at {}, --api {}", plan.model, plan.urls().join(", "), plan.api));
        if let Some(url) = &plan.metrics_url {
            terminal::say(&format!("Server metrics: {url}"));
        }
        Ok(endpoint)
    }

    /// Creates the run folder. Targets keep their order, and `plan` gets the command line.
    pub fn session(&self, plan: Plan, endpoints: Vec<Endpoint>, out: Option<&Path>) -> Result<Session> {
        let plan = Plan { command: secrets::scrub_arguments(cli::arguments()), ..plan };
        let mut session = Session::new(plan, Some(Folder::create(out)?), self.clock, self.interrupt.clone());
        session.datasets = self.datasets.clone();
        session.exporter = self.recording.otlp.as_ref().map(Exporter::start);
        session.run.header.commit =
            self.recording.commit.as_deref().map(secrets::redact_in_name).or_else(commit::current);
        for endpoint in endpoints {
            session.add_target(endpoint);
        }
        Ok(session)
    }

    /// Saves and prints the run, however the measuring ended. Fails if it did, if no request succeeded, or if a
    /// server was dead at the end.
    pub async fn conclude(&mut self, mut session: Session, measured: Result<()>) -> Result<Run> {
        let saved = save(&mut session, measured.is_ok());
        terminal::say("");
        let printed = terminal::print(&report::render(&session.run, Format::Table, terminal::colour()));
        let deaths = self.servers.deaths().await;
        for death in &deaths {
            terminal::say(&format!("\nwarning: {death}"));
        }
        if let Some(folder) = session.folder.as_ref().filter(|_| saved.is_ok()) {
            terminal::say(&format!("\nSaved in {}", folder.path().display()));
        }
        measured.and(saved).and(printed)?;
        let requests = || session.run.steps.iter().map(|step| step.summary.requests);
        // With more shards than users or requests, some have nothing to send.
        let is_idle =
            session.run.plan().partial_shards().is_some() && requests().all(|requests| requests.sent == 0);
        let only_cut_off = requests().all(|requests| requests.failed == 0);
        // Users who all hang up, as `--cancel 100%` asks, finish nothing by design.
        let has_hung_up = only_cut_off && requests().any(|requests| requests.cancelled > 0);
        if !is_idle && !has_hung_up && requests().all(|requests| requests.ok == 0) {
            let advice = if only_cut_off {
                "none finished in time, so raise --duration"
            } else {
                "the errors are listed above"
            };
            return Err(Failure::cannot_measure(format!("no request succeeded; {advice}")));
        }
        let died = (!deaths.is_empty()).then(|| "the server died during the run".to_owned());
        // A missed SLO has an exit code of its own.
        let missed_slo = session.run.slo_verdict().is_some_and(|verdict| verdict.exit() == Exit::Failed);
        match died.or_else(|| session.run.server_down()).filter(|_| !missed_slo) {
            Some(reason) => Err(Failure::cannot_measure(reason)),
            None => Ok(session.run),
        }
    }
}
