//! Reads from a socket, and tells when the kernel received the bytes. Only Linux can tell.
//!
//! Linux joins segments that wait in a socket, so a read has the time of the last one that had arrived.
//! No crate in use here decodes this control message, hence the two calls into libc.

pub use system::{enable, receive};

#[cfg(target_os = "linux")]
mod system {
    use std::io;
    use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
    use std::sync::OnceLock;
    use std::time::{Duration, SystemTime};

    use rustix::net::{AddressFamily, SocketFlags, SocketType};
    use tokio::io::ReadBuf;

    /// The one control message that the socket is set to deliver.
    #[repr(C)]
    struct Control {
        header: libc::cmsghdr,
        time: libc::timespec,
    }

    pub fn enable(socket: BorrowedFd<'_>) -> io::Result<()> {
        // Linux stamps packets only while some socket asks for it, and takes a moment to begin. This unbound one
        // keeps it on between one connection and the next.
        static KEEPER: OnceLock<Option<OwnedFd>> = OnceLock::new();
        KEEPER.get_or_init(|| {
            let keeper =
                rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
            keeper.ok().filter(|keeper| set_option(keeper).is_ok())
        });
        set_option(&socket)
    }

    fn set_option(socket: &impl AsRawFd) -> io::Result<()> {
        let (on, size): (libc::c_int, _) = (1, size_of::<libc::c_int>() as libc::socklen_t);
        let (socket, value) = (socket.as_raw_fd(), (&raw const on).cast());
        // SAFETY: the pointer and size describe `on`, which outlives the call.
        let result = unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, value, size) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Reads into `buffer`, and tells when the bytes arrived.
    pub fn receive(socket: BorrowedFd<'_>, buffer: &mut ReadBuf<'_>) -> io::Result<Option<SystemTime>> {
        // SAFETY: only the kernel writes to it, and only received bytes, so no byte becomes uninitialised.
        let unfilled = unsafe { buffer.unfilled_mut() };
        // SAFETY: both hold only integers and raw pointers, for which zero is a valid value.
        let (mut message, mut control): (libc::msghdr, Control) = unsafe { std::mem::zeroed() };
        let mut slice = libc::iovec { iov_base: unfilled.as_mut_ptr().cast(), iov_len: unfilled.len() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut slice, 1);
        (message.msg_control, message.msg_controllen) =
            ((&raw mut control).cast(), size_of::<Control>() as _);
        // SAFETY: `message` points at `slice`, `unfilled` and `control` with their true sizes, and all outlive the call.
        let read = unsafe { libc::recvmsg(socket.as_raw_fd(), &raw mut message, 0) };
        let read = usize::try_from(read).map_err(|_| io::Error::last_os_error())?;
        // SAFETY: the kernel has written the first `read` unfilled bytes.
        unsafe { buffer.assume_init(read) };
        buffer.advance(read);
        let Control { header, time } = control;
        let is_stamped = (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_TIMESTAMPNS);
        let since_1970 = is_stamped.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32));
        Ok(since_1970.and_then(|time| SystemTime::UNIX_EPOCH.checked_add(time)))
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::io;
    use std::os::fd::BorrowedFd;
    use std::time::SystemTime;

    use tokio::io::ReadBuf;

    pub fn enable(_: BorrowedFd<'_>) -> io::Result<()> {
        Ok(())
    }

    pub fn receive(socket: BorrowedFd<'_>, buffer: &mut ReadBuf<'_>) -> io::Result<Option<SystemTime>> {
        let read = rustix::io::read(socket, buffer.initialize_unfilled())?;
        buffer.advance(read);
        Ok(None)
    }
}
