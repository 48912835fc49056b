//! llmbench's reference LLM server. It knows nothing of the benchmark and never reaches out to a network.
//!
//! A request passes through `http` (wire formats), `text` (template and tokens), `scheduler` (slots, cache
//! pages and batches) and `device` (one whole step of the `model`). `engine` is the thread that drives them.

mod device;
mod engine;
mod error;
mod http;
mod model;
mod options;
mod sampling;
mod scheduler;
#[cfg(test)]
mod tests;
mod text;

use std::io::{self, Write};
use std::path::PathBuf;
use std::thread;

pub use error::Error;
pub use options::ServeOptions;

/// Loads the model, prints `listening on http://HOST:PORT` to standard output, and serves until it fails.
///
/// `downloaded` is the folder with the model's files when `options.model` is a hub name. The caller raises the
/// limit on open files, since the usual one is below what the queue admits.
pub fn serve(options: ServeOptions, downloaded: Option<PathBuf>) -> Result<(), Error> {
    const CORES_PER_HTTP_THREAD: usize = 4;

    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores().div_ceil(CORES_PER_HTTP_THREAD).min(4))
        .max_blocking_threads(cores())
        .thread_name("http")
        .enable_all()
        .build()
        .map_err(Error::while_trying_to("start the HTTP threads"))?;
    runtime.block_on(async {
        let server = http::Server::start(options, downloaded).await?;
        writeln!(io::stdout(), "listening on http://{}", server.address())
            .map_err(Error::while_trying_to("write to standard output"))?;
        server.run().await
    })
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Tells the user something on standard error. A closed pipe is no reason to stop serving.
fn note(message: impl std::fmt::Display) {
    if !cfg!(test) {
        let _ = writeln!(io::stderr(), "{message}");
    }
}
