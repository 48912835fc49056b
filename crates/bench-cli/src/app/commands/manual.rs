//! `llmbench completions`, `man` and `schema`: what a shell, `man` and a program need, from the definitions in the code.

use std::path::PathBuf;

use serde_json::json;

use crate::app::{output, terminal};
use crate::data::exit::{Exit, Failure, Result};
use crate::report;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench schema > run.schema.json")]
pub struct Schema {}

impl Schema {
    pub fn execute(self) -> Result<Exit> {
        terminal::print(&report::json(&report::schema())).map(|()| Exit::Success)
    }
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench completions bash > ~/.local/share/bash-completion/completions/llmbench
  llmbench completions zsh > ~/.zfunc/_llmbench
  llmbench completions fish > ~/.config/fish/completions/llmbench.fish")]
pub struct Completions {
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn execute(self, mut main: clap::Command) -> Result<Exit> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut main, "llmbench", &mut script);
        let script = String::from_utf8_lossy(&script);
        terminal::answer(|| script.to_string(), || json!({"script": script})).map(|()| Exit::Success)
    }
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench man sweep | man -l -
  llmbench man --out ~/.local/share/man/man1        then: man llmbench-sweep")]
pub struct Man {
    /// The command whose page is printed [default: the main page]
    command: Vec<String>,
    /// Write every page into this folder instead
    #[arg(long, value_name = "DIR", conflicts_with = "command")]
    out: Option<PathBuf>,
}

impl Man {
    pub fn execute(self, main: clap::Command) -> Result<Exit> {
        let mut main = main.disable_help_subcommand(true);
        main.build();
        let Some(folder) = &self.out else {
            let command = self.command.iter().try_fold(&main, |parent, name| parent.find_subcommand(name));
            let command = command
                .ok_or_else(|| Failure::usage("there is no such command; `llmbench --help` lists them"))?;
            return terminal::answer(|| page(command), || json!({"page": page(command)}))
                .map(|()| Exit::Success);
        };
        let visible = || main.get_subcommands().filter(|command| !command.is_hide_set());
        let commands = visible().chain(visible().flat_map(clap::Command::get_subcommands)).chain([&main]);
        let file =
            |command: &clap::Command| (clap_mangen::Man::new(command.clone()).get_filename(), page(command));
        let paths =
            output::write_all(folder, &commands.map(file).collect::<Vec<_>>(), "\n.TH llmbench", "--out")?;
        terminal::answer(String::new, || json!({"files": paths})).map(|()| Exit::Success)
    }
}

fn page(command: &clap::Command) -> String {
    let mut roff = Vec::new();
    // Writing to memory cannot fail.
    let _ = clap_mangen::Man::new(command.clone()).render(&mut roff);
    // Examples stay unwrapped, so that they can be pasted.
    String::from_utf8_lossy(&roff).replace(".SH EXTRA\n", ".SH NOTES AND EXAMPLES\n.nf\n")
}
