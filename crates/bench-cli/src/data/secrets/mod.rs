//! Keeps keys out of every output. A secret is registered where it enters, since a server may echo it anywhere.

mod choices;
mod command;
mod find;
mod fragments;
mod names;
mod plain;
mod registry;
mod scrub;
mod spellings;
mod tags;
#[cfg(test)]
mod tests;

pub use choices::split_choices;
pub use command::{hidden_settings, register_in_command, scrub_choice, scrub_command};
pub use find::{register_header, register_in_arguments};
pub use registry::{redact, redact_in_name, register};
pub use scrub::{may_be_equal, scrub_arguments, scrub_json, without_credentials};
pub use tags::Tags;
