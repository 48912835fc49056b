//! The command line as text, and clap's errors as ours.

/// clap's message without the "error: " that `main` adds.
pub fn error_message(error: &clap::Error) -> String {
    error.to_string().trim_start_matches("error: ").trim_end().to_owned()
}

/// This process's command line, as text.
pub fn arguments() -> Vec<String> {
    let rest = std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned());
    ["llmbench".to_owned()].into_iter().chain(rest).collect()
}
