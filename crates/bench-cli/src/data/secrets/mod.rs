//! Keeps keys out of every output. A secret is registered where it enters, since a server may echo it anywhere.

mod find;
mod names;
mod registry;
mod scrub;
mod spellings;
#[cfg(test)]
mod tests;

pub use find::{register_header, register_in_arguments, register_in_command};
pub use registry::{redact, redact_in_name, register};
pub use scrub::{may_be_equal, scrub_arguments, scrub_json, without_credentials};
