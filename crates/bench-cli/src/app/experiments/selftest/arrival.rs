//! Reads from a socket, and tells when the bytes arrived. Linux stamps each packet, so there the metronome's own
//! delay in reading does not count as the client's error.

use std::io;
use std::os::fd::AsFd;
use std::time::SystemTime;

use tokio::io::ReadBuf;
use tokio::net::{TcpSocket, TcpStream};

use crate::load::transport::receive_time;

pub fn ask_for_stamps(socket: &TcpSocket) -> io::Result<()> {
    receive_time::enable(socket.as_fd())
}

pub fn read(stream: &TcpStream, into: &mut Vec<u8>) -> io::Result<SystemTime> {
    let mut bytes = [0; 8192];
    let mut buffer = ReadBuf::new(&mut bytes);
    let stamp = receive_time::receive(stream.as_fd(), &mut buffer)?;
    into.extend_from_slice(buffer.filled());
    if buffer.filled().is_empty() {
        Err(io::ErrorKind::UnexpectedEof.into())
    } else {
        Ok(stamp.unwrap_or_else(SystemTime::now))
    }
}
