//! `llmbench selftest`, and the hidden `llmbench metronome` that it measures.

use std::path::PathBuf;
use std::time::Duration;

use super::measure::with_context;
use crate::app::cli::{self, FlagText};
use crate::app::experiments::selftest::metronome::{self, Timing};
use crate::app::experiments::selftest::{self, GAP_MS, TTFT_MS};
use crate::app::open_files::make_room_for;
use crate::app::planner::DraftPlan;
use crate::app::session::Session;
use crate::app::{servers, terminal};
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::Folder;
use crate::data::plan::Plan;

#[derive(clap::Args)]
#[command(after_help = "\
Takes under a minute and needs no server. Exits 4 if the machine is too busy for any load to be trustworthy.

Examples:
  llmbench selftest
  llmbench selftest --max-streams 256 --out runs/selftest")]
pub struct Selftest {
    /// The most streams to try
    #[arg(long, value_name = "N", default_value = "16384", value_parser = clap::value_parser!(u32).range(1..))]
    max_streams: u32,
    /// Save the steps as a run folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl Selftest {
    pub fn execute(self) -> Result<Exit> {
        Folder::check(self.out.as_deref())?;
        with_context(async |context| {
            let (address, _server) = servers::start_own(&["metronome"]).await?;
            let mut flags = FlagText::default();
            let url = address.to_string();
            for (name, value) in [
                ("url", &*url),
                ("api", "openai-chat"),
                ("input-tokens", "128"),
                ("output-tokens", "50"),
                ("duration", "8s"),
            ] {
                flags.set(name, [value]);
            }
            let mut draft = DraftPlan::new(cli::run_spec(&[flags.parse()?.settings()?])?)?;
            let mut endpoints = context.connect(&mut draft).await?;
            let server = endpoints[0].transport.clone();
            let folder = self.out.as_deref().map(|out| Folder::create(Some(out))).transpose()?;
            let mut session = Session::new(Plan::default(), folder, context.clock, context.interrupt.clone());
            session.add_target(endpoints.remove(0));
            let most_streams = (0..32)
                .map(|halvings| self.max_streams >> halvings)
                .find(|streams| make_room_for((*streams).into()).is_ok());
            let mut levels = Vec::new();
            let measured = selftest::measure_levels(
                &mut session,
                &*server,
                &draft.steps[0],
                most_streams.unwrap_or(1),
                &mut levels,
            )
            .await;
            session.run.header.complete = measured.is_ok();
            let json = || serde_json::json!({"highest_trusted": selftest::highest_trusted(&levels), "levels": levels});
            terminal::answer(|| selftest::render(&levels), json).and(measured).and(session.save())?;
            Ok(if selftest::highest_trusted(&levels).is_some() { Exit::Success } else { Exit::Inconclusive })
        })
    }
}

#[derive(clap::Args)]
pub struct Metronome {
    #[arg(default_value_t = 0)]
    port: u16,
    #[arg(default_value_t = TTFT_MS, value_parser = clap::value_parser!(u64).range(..3_600_000))]
    ttft_ms: u64,
    #[arg(default_value_t = GAP_MS, value_parser = clap::value_parser!(u64).range(..3_600_000))]
    gap_ms: u64,
}

impl Metronome {
    pub fn execute(self) -> Result<Exit> {
        make_room_for(0)?;
        let timing =
            Timing { first: Duration::from_millis(self.ttft_ms), gap: Duration::from_millis(self.gap_ms) };
        let half_the_cores = std::thread::available_parallelism().map_or(1, usize::from).div_ceil(2);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(half_the_cores).enable_all().build();
        let served = runtime.and_then(|runtime| runtime.block_on(metronome::serve(self.port, timing)));
        served
            .map(|()| Exit::Success)
            .map_err(|error| Failure::cannot_measure(format!("the metronome failed: {error}")))
    }
}
