//! `llmbench merge`: the shards of a run as one run.

use std::path::{Path, PathBuf};

use super::publish;
use crate::analysis::merge::{self, Part};
use crate::analysis::run::Run;
use crate::app::terminal;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::{self, Folder, SavedRun};
use crate::data::verdict::Verdict;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench merge runs/part-0 runs/part-1 runs/part-2 --out runs/whole
  llmbench merge runs/job --out runs/whole        the folders shard-0, shard-1, … within it

Exit codes: 0 merged, 1 an SLO failed, 2 a shard is missing, repeated or mismatched, 4 an SLO cannot be judged.")]
pub struct Merge {
    /// The shards' run folders, or a folder that holds them
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// The merged run's folder [default: runs/DATE-TIME]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Merge although shards or records are missing; the run is then incomplete, and passes no gate
    #[arg(long)]
    allow_missing: bool,
}

impl Merge {
    pub fn execute(self) -> Result<Exit> {
        Folder::check(self.out.as_deref())?;
        let paths: Vec<PathBuf> = self.runs.iter().flat_map(|path| shards_in(path)).collect();
        let saved: Vec<SavedRun> = paths.iter().map(|path| SavedRun::open(path)).collect::<Result<_>>()?;
        let part = |(path, run): (&PathBuf, &SavedRun)| {
            Part::new(path.display().to_string(), run.header.clone(), run.events()?)
        };
        let merge = merge::Merge::new(
            paths.iter().zip(&saved).map(part).collect::<Result<_>>()?,
            self.allow_missing,
        )?;
        merge.warnings.iter().for_each(|warning| terminal::say(&format!("warning: {warning}.")));
        // Each shard's two files are open at once.
        crate::app::open_files::make_room_for(2 * saved.len() as u64)?;
        let mut folder = Folder::create(self.out.as_deref())?;
        let events = merge.events(|place| saved[place].events())?;
        let copied = events.map(|entry| entry.and_then(|entry| folder.append(&entry).map(|()| entry)));
        let run = Run::replay(merge.header.clone(), copied)?;
        folder.flush()?;
        publish::save(&run, &folder.documents)?;
        publish::print(&run)?;
        terminal::say(&format!("\nSaved in {}", folder.path().display()));
        if run.steps.iter().all(|step| step.summary.requests.ok == 0) {
            return Err(Failure::cannot_measure(
                "no request succeeded in any shard; the merged report has the errors",
            ));
        }
        if let Some(down) = run.server_down().filter(|_| run.slo_verdict() != Some(Verdict::Fail)) {
            return Err(Failure::cannot_measure(down));
        }
        let doubt = (!run.header.complete && !run.plan().slos.is_empty()).then_some(Verdict::Inconclusive);
        Ok(run.slo_verdict().max(doubt).map_or(Exit::Success, |verdict| verdict.exit()))
    }
}

/// The folders that `--shard auto` made within `path`; without any, `path` itself.
fn shards_in(path: &Path) -> Vec<PathBuf> {
    let entries = path.read_dir().into_iter().flatten().flatten();
    let mut shards: Vec<PathBuf> = entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"shard-"))
        .map(|entry| entry.path())
        .filter(|path| folder::holds_a_run(path))
        .collect();
    shards.sort();
    if shards.is_empty() { vec![path.to_owned()] } else { shards }
}
