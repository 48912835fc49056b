//! clap's errors as ours.

/// clap's message without the "error: " that `main` adds.
pub fn error_message(error: &clap::Error) -> String {
    error.to_string().trim_start_matches("error: ").trim_end().to_owned()
}
