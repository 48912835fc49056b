//! A TCP stream that notes when the kernel received what it read.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::receive_time;

pub struct Socket {
    stream: TcpStream,
    handle: SocketHandle,
}

/// Reaches a socket that TLS and hyper have taken over.
#[derive(Clone, Default)]
pub struct SocketHandle(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    received_at: Option<SystemTime>,
    ask_the_kernel: bool,
}

impl SocketHandle {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// When the last bytes that were read had arrived.
    pub fn received_at(&self) -> Option<SystemTime> {
        self.state().received_at
    }

    /// Makes the next read a system call even if tokio knows of nothing to read. It learns only between tasks.
    pub fn ask_the_kernel(&self) {
        self.state().ask_the_kernel = true;
    }
}

impl Socket {
    pub fn new(stream: TcpStream) -> (Self, SocketHandle) {
        // Where the kernel refuses, reads have no receive time, and their records say so.
        let _ = receive_time::enable(stream.as_fd());
        let handle = SocketHandle::default();
        (Self { stream, handle: handle.clone() }, handle)
    }

    /// Tells whether it filled `buffer`, so that more may be waiting.
    fn receive(&self, buffer: &mut ReadBuf<'_>, state: &mut State) -> io::Result<bool> {
        let room = buffer.remaining();
        let at = receive_time::receive(self.stream.as_fd(), buffer)?;
        if buffer.remaining() < room {
            state.received_at = at;
        }
        Ok(buffer.remaining() == 0)
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut state = self.handle.state();
        if std::mem::take(&mut state.ask_the_kernel) {
            match self.receive(buffer, &mut state) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result.map(drop)),
            }
        }
        loop {
            ready!(self.stream.poll_read_ready(cx))?;
            let mut has_read = false;
            let result = self.stream.try_io(Interest::READABLE, || {
                let is_full = self.receive(buffer, &mut state)?;
                has_read = true;
                // A short read has emptied the socket. Telling tokio so saves a system call for every token.
                if is_full { Ok(()) } else { Err(ErrorKind::WouldBlock.into()) }
            });
            match result {
                _ if has_read => return Poll::Ready(Ok(())),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result),
            }
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
