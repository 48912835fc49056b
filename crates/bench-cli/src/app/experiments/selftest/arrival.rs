//! Reads from a socket, and tells when the bytes arrived. Linux stamps each packet, so there the metronome's own
//! delay in reading does not count as the client's error.

use std::io;
use std::time::SystemTime;

use tokio::net::TcpStream;

pub use stamps::ask_for_stamps;

pub fn read(stream: &TcpStream, into: &mut Vec<u8>) -> io::Result<SystemTime> {
    let mut buffer = [0; 8192];
    let (read, stamp) = stamps::receive(stream, &mut buffer)?;
    into.extend_from_slice(&buffer[..read]);
    if read == 0 {
        Err(io::ErrorKind::UnexpectedEof.into())
    } else {
        Ok(stamp.unwrap_or_else(SystemTime::now))
    }
}

#[cfg(target_os = "linux")]
mod stamps {
    use std::io;
    use std::os::fd::AsRawFd;
    use std::time::{Duration, SystemTime};

    use tokio::net::{TcpSocket, TcpStream};

    /// The one control message that the socket is set to deliver.
    #[repr(C)]
    struct Control {
        header: libc::cmsghdr,
        stamp: libc::timespec,
    }

    pub fn ask_for_stamps(socket: &TcpSocket) -> io::Result<()> {
        let (on, size): (libc::c_int, _) = (1, size_of::<libc::c_int>() as libc::socklen_t);
        // SAFETY: the pointer and size describe `on`, which outlives the call.
        let result = unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_TIMESTAMPNS,
                (&raw const on).cast(),
                size,
            )
        };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    pub fn receive(stream: &TcpStream, buffer: &mut [u8]) -> io::Result<(usize, Option<SystemTime>)> {
        // SAFETY: both hold only integers and raw pointers, for which zero is a valid value.
        let (mut message, mut control): (libc::msghdr, Control) = unsafe { std::mem::zeroed() };
        let mut slice = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut slice, 1);
        (message.msg_control, message.msg_controllen) =
            ((&raw mut control).cast(), size_of::<Control>() as _);
        // SAFETY: `message` points at `slice`, `buffer` and `control` with their true sizes, and all outlive the call.
        let read = unsafe { libc::recvmsg(stream.as_raw_fd(), &raw mut message, 0) };
        let read = usize::try_from(read).map_err(|_| io::Error::last_os_error())?;
        let since_1970 = Duration::new(control.stamp.tv_sec as u64, control.stamp.tv_nsec as u32);
        Ok((
            read,
            (control.header.cmsg_type == libc::SCM_TIMESTAMPNS).then(|| SystemTime::UNIX_EPOCH + since_1970),
        ))
    }
}

#[cfg(not(target_os = "linux"))]
mod stamps {
    use std::io;
    use std::time::SystemTime;

    use tokio::net::{TcpSocket, TcpStream};

    pub fn ask_for_stamps(_: &TcpSocket) -> io::Result<()> {
        Ok(())
    }

    pub fn receive(stream: &TcpStream, buffer: &mut [u8]) -> io::Result<(usize, Option<SystemTime>)> {
        Ok((stream.try_read(buffer)?, None))
    }
}
