//! Starts the HTTP threads and serves.

use std::io::{self, Write};

use crate::host::cores;
use crate::{Downloaded, Error, ServeOptions, http};

/// Loads the model, prints what `announce` makes of its URL to standard output, and serves until it fails.
///
/// The caller raises the limit on open files, since the usual one is below what the queue admits.
pub fn serve(
    options: ServeOptions,
    downloaded: Downloaded,
    announce: fn(String) -> String,
) -> Result<(), Error> {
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
        writeln!(io::stdout(), "{}", announce(format!("http://{}", server.address())))
            .map_err(Error::while_trying_to("write to standard output"))?;
        server.run().await
    })
}
