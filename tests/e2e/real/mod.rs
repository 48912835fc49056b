//! Tests against real servers. They are ignored unless asked for, and then need `$LLMBENCH_SERVERS`: a folder in
//! which each of `tests/servers/NAME/install.sh` has installed into `NAME`.

mod fleets;
mod protocols;
pub mod server;
mod vllm_client;
mod workloads;
