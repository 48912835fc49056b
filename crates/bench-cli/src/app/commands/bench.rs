//! `llmbench bench serve`: runs a `vllm bench serve` line, and writes vLLM's result file.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use super::sweep;
use crate::analysis::run::Run;
use crate::app::cli::BenchServeFlags;
use crate::app::planner::DraftPlan;
use crate::app::{output, terminal};
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::SavedRun;
use crate::report::vllm::{self, Options};

const HELP: &str = "\
Flags may be shortened while they stay unambiguous, and written with underscores.

Examples:
  llmbench bench serve --model M --max-concurrency 32 --num-prompts 200
  llmbench bench serve --backend openai-chat --request-rate 4 --save-result";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Bench {
    #[command(subcommand)]
    command: BenchCommand,
}

#[derive(clap::Subcommand)]
enum BenchCommand {
    /// Run a `vllm bench serve` line, with vLLM's defaults
    #[command(after_help = HELP, args_override_self = true, allow_negative_numbers = true)]
    Serve(BenchServeFlags),
}

impl Bench {
    pub fn execute(self) -> Result<Exit> {
        let BenchCommand::Serve(flags) = self.command;
        let options = flags.result_options()?;
        let draft = DraftPlan::new(flags.run_spec()?)?;
        if flags.own.dry_run {
            return sweep::dry_run(draft);
        }
        let result = &flags.result;
        let is_saved = result.save_result || result.append_result;
        if is_saved {
            let path = result_path(&flags, "model", "date");
            check_writable(&path)?;
            check_not_the_users(&path, result.append_result)?;
        }
        let (run, folder) = sweep::measure(draft, None)?;
        let saved = SavedRun::open(&folder)?;
        terminal::print_unless_json(&vllm::summary(
            &vllm::first_figures(&run, &options, saved.events()?)?,
            &options,
        ))?;
        if is_saved {
            let model = flags.server.model.as_ref().or(run.plan().model.as_ref()).map_or("", String::as_str);
            let began = jiff::Timestamp::from_microsecond(run.header.origin_unix_us.cast_signed());
            let date = began.unwrap_or_default().strftime("%Y%m%d-%H%M%S").to_string();
            let path = result_path(&flags, model, &date);
            check_not_the_users(&path, result.append_result)?;
            save(&path, result.append_result, &run, &options, &saved).map_err(|error| {
                Failure::cannot_measure(format!(
                    "cannot write {}: {error}\nThe figures are in: llmbench report {} --format vllm",
                    path.display(),
                    folder.display()
                ))
            })?;
            terminal::say(&format!("vLLM's result file: {}", path.display()));
        }
        Ok(sweep::exit_code(&run))
    }
}

fn result_path(flags: &BenchServeFlags, model: &str, date: &str) -> PathBuf {
    let name = flags.result.result_filename.clone().filter(|name| !name.as_os_str().is_empty());
    let folder = flags.result.result_dir.clone().unwrap_or_default();
    folder.join(name.unwrap_or_else(|| flags.default_file_name(model, date).into()))
}

/// Finds out before the run that its result could not be written. An existing file is left as it is.
fn check_writable(path: &Path) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let opened = if path.exists() {
        File::options().append(true).open(path)
    } else {
        fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder))
    };
    opened.map(drop).map_err(|error| {
        Failure::usage(format!(
            "cannot write the result file in {}: {error}; check --result-dir and --result-filename",
            folder.display()
        ))
    })
}

/// As in vLLM, an earlier result is replaced.
fn check_not_the_users(path: &Path, append: bool) -> Result<()> {
    if append {
        Ok(())
    } else {
        output::check_replaceable(path, "\"total_output_tokens\"", "--result-filename")
    }
}

fn save(path: &Path, append: bool, run: &Run, options: &Options, saved: &SavedRun) -> io::Result<()> {
    let mut file = if append {
        File::options().read(true).append(true).create(true).open(path)?
    } else {
        File::create(path)?
    };
    // vLLM leaves its last line open.
    let mut last = [b'\n'];
    if append && file.seek(SeekFrom::End(-1)).is_ok() {
        file.read_exact(&mut last)?;
    }
    let mut out = BufWriter::new(file);
    if last != [b'\n'] {
        writeln!(out)?;
    }
    vllm::write(&mut out, run, options, || saved.events())?;
    out.flush()
}
