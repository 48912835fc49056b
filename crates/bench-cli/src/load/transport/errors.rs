//! Sorts the errors of sockets, TLS, hyper and reqwest into the kinds that a record names.

use std::error::Error;

use rustix::io::Errno;

use crate::data::record::{Fault, FaultKind};
use crate::data::text;

/// `otherwise` tells what was going on: `Connect`, `Reset` before the reply's head, or `Truncated` after it.
pub fn fault(error: &(dyn Error + 'static), otherwise: FaultKind) -> Fault {
    let causes = text::with_causes(error);
    let causes = causes
        .trim_start_matches("client error (Connect): ")
        .trim_start_matches("client error (SendRequest): ");
    Fault::new(classify(error, otherwise), causes)
}

fn classify(error: &(dyn Error + 'static), otherwise: FaultKind) -> FaultKind {
    // An I/O error's `source` skips the error that it wraps.
    fn cause<'a>(error: &&'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
        let wrapped = error.downcast_ref::<std::io::Error>().and_then(|io| io.get_ref());
        wrapped.map(|inner| inner as &dyn Error).or((*error).source())
    }
    for cause in std::iter::successors(Some(error), cause) {
        if cause.is::<rustls::Error>() {
            return FaultKind::Tls;
        }
        if cause.downcast_ref::<hyper::Error>().is_some_and(hyper::Error::is_parse) {
            return FaultKind::BadResponse;
        }
        match cause.downcast_ref().and_then(Errno::from_io_error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::ADDRNOTAVAIL | Errno::NOBUFS) => {
                return FaultKind::ClientResources;
            }
            Some(Errno::CONNRESET | Errno::PIPE) if otherwise != FaultKind::Connect => {
                return FaultKind::Reset;
            }
            _ => {}
        }
    }
    otherwise
}
