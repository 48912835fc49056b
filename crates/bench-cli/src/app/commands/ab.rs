//! `llmbench ab`: two servers in turns, then the gate.

use super::ab_test::AbFlags;
use super::measure::with_context;
use crate::analysis::compare::Comparison;
use crate::app::cli::{FlagText, Measurement, Settings};
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::Folder;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench ab --baseline localhost:8000 --candidate localhost:8001 --concurrency 8
  llmbench ab --baseline 'old/llama-server -m m.gguf --port {port}' \\
              --candidate 'new/llama-server -m m.gguf --port {port}' --warmup 2 --max-regression 3%

Exit codes: 0 passed, 1 failed, 3 a server did not answer, 4 inconclusive.")]
#[command(mut_arg("url", |flag| flag.help("Where a command without {port} will listen")))]
pub struct Ab {
    /// The accepted server: its URL, or a shell command that starts it on {port}
    #[arg(long, value_name = "URL_OR_COMMAND")]
    baseline: String,
    /// The server to judge, in the same forms
    #[arg(long, value_name = "URL_OR_COMMAND")]
    candidate: String,
    #[command(flatten)]
    ab_test: AbFlags,
}

impl Ab {
    pub fn execute(self) -> Result<Exit> {
        let request = self.ab_test.load()?;
        let measurement = &request.measurement;
        if measurement.flags.has("url")
            && ![&self.baseline, &self.candidate]
                .into_iter()
                .any(|side| is_command(side) && !side.contains("{port}"))
        {
            return Err(Failure::usage(
                "in ab, --url only says where a command without {port} will listen; leave it out",
            ));
        }
        let (baseline, candidate) = (
            side(measurement, "--baseline", &self.baseline)?,
            side(measurement, "--candidate", &self.candidate)?,
        );
        let ab_test = request.ab_test(&baseline, &candidate)?;
        let out = candidate.first().and_then(|step| step.out.as_deref());
        Folder::check(out)?;
        if candidate.iter().any(|step| step.dry_run) {
            return ab_test.dry_run("");
        }
        with_context(async |context| {
            let run = ab_test
                .measure(context, out, |so_far| so_far.is_open())
                .await
                .map_err(|failed| failed.failure)?;
            let verdict = Comparison::so_far(&run).and_then(|comparison| comparison.verdict);
            Ok(verdict.map_or(Exit::Inconclusive, |verdict| verdict.exit()))
        })
    }
}

fn side(measurement: &Measurement, flag: &str, server: &str) -> Result<Vec<Settings>> {
    let has_port = server.contains("{port}");
    let mut target = FlagText::default();
    target.set(if is_command(server) { "serve" } else { "url" }, [server]);
    if is_command(server) && !has_port {
        let url = measurement.flags.text("url").ok_or_else(|| {
            Failure::usage(format!(
                "{flag} needs {{port}} where the server's port goes, or --url to say where it will listen"
            ))
        })?;
        target.set("url", [url]);
    }
    Measurement { flags: measurement.flags.under(&target.parse()?), ..measurement.clone() }.steps()
}

fn is_command(server: &str) -> bool {
    server.contains("{port}") || server.trim().contains(char::is_whitespace) || server.starts_with(['.', '/'])
}
