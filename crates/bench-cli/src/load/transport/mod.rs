//! Moves bytes to and from a server.

mod connection;
mod errors;
mod fetch;
mod grpc;
mod gzip;
mod headers;
pub mod http;
mod keep_alive;
mod peer;
mod preconnect;
pub mod receive_time;
#[cfg(test)]
pub mod scripted;
mod socket;
mod tls;
mod via_hyper;
mod via_reqwest;
mod wake_filter;

pub use connection::{Connection, Request, Transport};
pub use fetch::{begin, call, get, read};
