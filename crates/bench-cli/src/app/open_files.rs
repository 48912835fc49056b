//! The process's limit on open files.

use rustix::process::{Resource, getrlimit, setrlimit};

use crate::data::exit::{Failure, Result};

/// Raises the limit on open files as far as allowed, and refuses a load that would still run into it.
pub fn make_room_for(connections: u64) -> Result<()> {
    const OWN_USE: u64 = 64;
    const USUAL_MOST: u64 = 16_384;
    // macOS reports no hard limit, and refuses a soft one above its own.
    const FALLBACKS: [u64; 2] = [1 << 20, 10_240];
    let limit = getrlimit(Resource::Nofile);
    let raise = |to: &u64| {
        setrlimit(Resource::Nofile, rustix::process::Rlimit { current: Some(*to), ..limit }).is_ok()
    };
    let current = limit.current.unwrap_or(u64::MAX);
    let allowed =
        limit.maximum.into_iter().chain(FALLBACKS).filter(|to| *to > current).find(raise).unwrap_or(current);
    if connections + OWN_USE > allowed {
        return Err(Failure::usage(format!(
            "{connections} connections need {} open files, and this process may have {allowed}; raise the hard limit (ulimit -Hn)",
            connections + OWN_USE
        )));
    }
    // Linux stalls a threaded process for milliseconds each time its table of descriptors doubles. Taking a
    // high number once grows the table now, and not in the middle of a step.
    let highest = (connections + OWN_USE).max(USUAL_MOST).min(allowed) - 1;
    drop(rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), highest.try_into().unwrap_or(0)));
    Ok(())
}
