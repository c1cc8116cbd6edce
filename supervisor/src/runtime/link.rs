//! The front's end of the socket that joins it to a backend.
//!
//! The runtime watches it for reading alone. A socket that is also watched for writing wakes the front each time
//! that the backend takes a line.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use axum::body::Bytes;
use gavel_protocol::excerpt;
use gavel_protocol::link::MAX_BACKEND_LINE;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;

use crate::process::ProcessEvent;

/// Enough to fill the socket's buffer with typical requests, and well within the kernel's limit of 1,024.
const MAX_LINES_IN_A_WRITE: usize = 128;
const RETRY_PAUSE: Duration = Duration::from_millis(1);

pub(super) struct Incoming {
    socket: BufReader<pipe::Receiver>,
    line: Vec<u8>,
}

pub(super) struct Outgoing {
    socket: UnixStream,
    /// Lines wait here so that a frozen backend cannot block the front. The window bounds their size.
    lines: VecDeque<Bytes>,
}

pub(super) fn split(socket: UnixStream) -> io::Result<(Incoming, Outgoing)> {
    socket.set_nonblocking(true)?;
    let reading = pipe::Receiver::from_owned_fd_unchecked(socket.try_clone()?.into())?;
    let incoming = Incoming { socket: BufReader::new(reading), line: Vec::new() };
    Ok((incoming, Outgoing { socket, lines: VecDeque::new() }))
}

impl Incoming {
    /// Cancelling it loses nothing.
    pub async fn read_frame(&mut self) -> ProcessEvent {
        let line = &mut self.line;
        let room = (MAX_BACKEND_LINE + 1).saturating_sub(line.len());
        let _ = (&mut self.socket).take(room as u64).read_until(b'\n', line).await;
        let event = match line.last() {
            Some(b'\n') => serde_json::from_slice(line).map(ProcessEvent::Frame).unwrap_or_else(|error| {
                ProcessEvent::Garbled(format!(
                    "the backend sent a line that is not a frame: {}",
                    excerpt(&error.to_string())
                ))
            }),
            _ if line.len() > MAX_BACKEND_LINE => {
                ProcessEvent::Garbled(format!("the backend sent a line of over {MAX_BACKEND_LINE} bytes"))
            }
            _ => ProcessEvent::LinkClosed,
        };
        line.clear();
        event
    }
}

impl Outgoing {
    pub fn push(&mut self, line: Bytes) {
        self.lines.push_back(line);
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Writes as many of the lines as one system call takes. Cancelling it loses nothing.
    pub async fn write_some(&mut self) {
        // After an error the reading side tells what happened.
        let Ok(mut written) = self.write_when_there_is_room().await else { return self.lines.clear() };
        while let Some(line) = self.lines.pop_front_if(|line| line.len() <= written) {
            written -= line.len();
        }
        if let Some(line) = self.lines.front_mut() {
            *line = line.slice(written..);
        }
    }

    async fn write_when_there_is_room(&self) -> io::Result<usize> {
        let lines: Vec<_> =
            self.lines.iter().take(MAX_LINES_IN_A_WRITE).map(|line| IoSlice::new(line)).collect();
        loop {
            match (&self.socket).write_vectored(&lines) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
            // A lack of descriptors must not lose the lines.
            if self.wait_for_room().await.is_err() {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }

    async fn wait_for_room(&self) -> io::Result<()> {
        pipe::Sender::from_owned_fd_unchecked(self.socket.try_clone()?.into())?.writable().await
    }
}
