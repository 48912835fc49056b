//! The HTTP server. A frontend is one file: it turns a body into a `Job`, and pieces of output into events.

mod answer;
mod app;
mod body;
mod channel;
mod connections;
mod error;
mod example;
mod generation;
mod job;
mod llamacpp;
mod openai;
mod reply;
mod server;
mod shared_detokenizer;
mod tasks;
mod triton;

pub use server::Server;
