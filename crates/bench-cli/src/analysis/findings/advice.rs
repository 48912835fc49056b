//! Names settings in a finding's advice: those of the server at hand, where it is known.

use super::scope::Scope;
use crate::data::server_notes::Software;

/// ` (vLLM: --max-num-seqs)`, or the settings of every server if this one is unknown. Empty if none applies.
pub fn settings(scope: &Scope, all: &[(Software, &str)]) -> String {
    let software = scope.notes().and_then(|notes| notes.software).or(Software::from_api(scope.target.api));
    let command = scope.target.serve.as_deref().unwrap_or_default();
    let is_switched_on = |setting: &str| {
        (setting.starts_with("--enable-") || setting.starts_with("--no-"))
            && command.split_whitespace().any(|word| word == setting)
    };
    // Nobody runs the reference engine without knowing it.
    let applies = |own: Software| software.map_or(own != Software::Llmbench, |known| known == own);
    let named: Vec<String> = all
        .iter()
        .filter(|(own, setting)| applies(*own) && !is_switched_on(setting))
        .map(|(own, setting)| format!("{}: {setting}", own.name()))
        .collect();
    if named.is_empty() { String::new() } else { format!(" ({})", named.join("; ")) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::run::Run;
    use crate::data::server_notes::ServerNotes;

    fn named(software: Option<Software>, command: &str) -> String {
        let mut run = Run::of(Vec::new());
        run.header.servers = vec![ServerNotes { software, ..ServerNotes::default() }];
        run.header.plan.targets[0].serve = Some(command.into());
        let all = [(Software::Vllm, "--enable-prefix-caching"), (Software::LlamaCpp, "cache_prompt")];
        settings(&Scope::each(&run).next().unwrap(), &all)
    }

    #[test]
    fn only_the_settings_of_the_server_at_hand_are_named_and_none_that_is_on() {
        assert_eq!(named(None, ""), " (vLLM: --enable-prefix-caching; llama.cpp: cache_prompt)");
        assert_eq!(named(Some(Software::Vllm), ""), " (vLLM: --enable-prefix-caching)");
        assert_eq!(named(Some(Software::Vllm), "vllm serve m --enable-prefix-caching"), "");
        assert_eq!(named(Some(Software::Ollama), ""), "");
    }
}
