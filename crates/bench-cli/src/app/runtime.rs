//! The threads that send load, and the signals that stop them.

use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::panel;
use crate::data::exit::{Exit, Failure, Result};
use crate::load::read_batching;

/// The workers last as long as the process, so that a name lookup that hangs cannot hold up the exit.
pub fn start_workers() -> std::io::Result<Handle> {
    // With one core there is no work to steal, and the plain scheduler costs less for each token.
    let has_one_core = std::thread::available_parallelism().is_ok_and(|cores| cores.get() == 1);
    let mut builder = if has_one_core { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    if has_one_core {
        builder.on_thread_park(read_batching::pause_before_parking);
    }
    let runtime = builder.enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

/// Cancelled by Ctrl-C, SIGTERM or SIGHUP.
pub fn on_signals() -> Result<CancellationToken> {
    let listen = |kind| {
        signal(kind).map_err(|error| Failure::cannot_measure(format!("cannot listen for signals: {error}")))
    };
    // With a handler, a file that outgrows its limit is a write error like a full disk, not the end of the process.
    drop(listen(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?);
    let interrupt = CancellationToken::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let (mut signals, interrupt) = (listen(kind)?, interrupt.clone());
        tokio::spawn(async move {
            signals.recv().await;
            interrupt.cancel();
            // One press can arrive twice, from the terminal and from a parent; a later one means "now".
            let pressed = std::time::Instant::now();
            while signals.recv().await.is_some() {
                if pressed.elapsed().as_millis() > 500 {
                    panel::erase_now();
                    std::process::exit(Exit::Interrupted as i32);
                }
            }
        });
    }
    // Under `nohup` the run is meant to outlive its terminal. A closing terminal may send several, so none means "now".
    if !is_ignored(libc::SIGHUP) {
        let (mut hang_ups, interrupt) = (listen(SignalKind::hangup())?, interrupt.clone());
        tokio::spawn(async move {
            hang_ups.recv().await;
            interrupt.cancel();
        });
    }
    Ok(interrupt)
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: the struct holds only integers and a nullable function pointer, for which zero is a valid value.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    // SAFETY: without a new action the call changes nothing, and it writes only to `action`, which outlives it.
    let result = unsafe { libc::sigaction(signal, std::ptr::null(), &raw mut action) };
    result == 0 && action.sa_sigaction == libc::SIG_IGN
}
