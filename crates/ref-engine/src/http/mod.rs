//! The HTTP server. A frontend is one file: it turns a body into a `Job`, and pieces of output into events.

mod app;
mod body;
mod channel;
mod detour;
mod error;
mod generation;
mod job;
mod llamacpp;
mod openai;
mod reply;
mod server;
mod triton;

pub use server::Server;
