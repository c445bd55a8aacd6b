//! Searching what a client sends on a WebSocket whose bytes pass as they are, compressed or not.

use std::io::{self, Cursor};

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

use super::codec::Encoding;
use super::scanner::{MAX_HELD, ScanError, StreamScanner};
use crate::proxy::exchange::{Alarm, Exchange};

pub const PLACE: &str = "a WebSocket message";
/// permessage-deflate leaves this off the end of each message.
const END_OF_BLOCK: Bytes = Bytes::from_static(&[0, 0, 0xff, 0xff]);
const READ_SIZE: usize = 8 << 10;

/// Copies both ways, until both sides are done or the client sends a real key.
pub async fn copy(
    client: impl AsyncRead + AsyncWrite,
    server: impl AsyncRead + AsyncWrite,
    exchange: &Exchange,
) -> io::Result<()> {
    let ((from_client, mut to_client), (mut from_server, to_server)) =
        (tokio::io::split(client), tokio::io::split(server));
    let inward = async {
        tokio::io::copy(&mut from_server, &mut to_client).await?;
        to_client.shutdown().await
    };
    let outward = Outward {
        from: from_client,
        to: to_server,
        unread: BytesMut::new(),
        unsent: BytesMut::new(),
        alarm: Alarm::of(exchange),
    };
    tokio::try_join!(outward.run(), inward).map(drop)
}

struct Outward<R, W> {
    from: R,
    to: W,
    unread: BytesMut,
    unsent: BytesMut,
    alarm: Alarm,
}

impl<R: AsyncRead + Unpin, W: AsyncWrite + Unpin> Outward<R, W> {
    async fn run(mut self) -> io::Result<()> {
        let state = self.alarm.state.clone();
        let buffers = state.memory.buffers_of(self.alarm.run.root());
        let scanner = |encodings| StreamScanner::new(state.keyring.scrubber(), encodings, &buffers);
        // One decoder serves the whole socket, since a message may refer back to earlier ones.
        let (mut plain, mut deflated, mut is_deflated) = (scanner(vec![]), None, false);
        let mut is_open = false;
        while let Some((header, mask, size)) = self.header().await? {
            if let OpCode::Control(_) = header.opcode {
                self.payload(&mut scanner(vec![]), mask, size, is_open).await?;
            } else {
                if header.opcode != OpCode::Data(Data::Continue) {
                    (plain, is_deflated) = (scanner(vec![]), header.rsv1);
                }
                let scanner = match is_deflated {
                    true => deflated.get_or_insert_with(|| scanner(vec![Encoding::Deflate])),
                    false => &mut plain,
                };
                self.payload(scanner, mask, size, false).await?;
                if header.is_final && is_deflated {
                    scanner.push(&END_OF_BLOCK).await.map_err(|stop| self.stop(stop))?;
                }
                is_open = !header.is_final && scanner.to_hold(self.unsent.len()) > 0;
            }
            self.send_unless(is_open).await?;
        }
        // The client is done, or sends something other than frames.
        self.unsent.unsplit(self.unread.split());
        self.send_unless(false).await?;
        tokio::io::copy(&mut self.from, &mut self.to).await?;
        self.to.shutdown().await
    }

    async fn header(&mut self) -> io::Result<Option<(FrameHeader, [u8; 4], u64)>> {
        loop {
            let mut cursor = Cursor::new(&self.unread[..]);
            match FrameHeader::parse(&mut cursor) {
                Ok(Some((header @ FrameHeader { mask: Some(mask), .. }, size))) => {
                    let length = cursor.position() as usize;
                    self.unsent.extend_from_slice(&self.unread.split_to(length));
                    return Ok(Some((header, mask, size)));
                }
                Ok(None) => {}
                _ => return Ok(None),
            }
            if !self.read().await? {
                return Ok(None);
            }
        }
    }

    /// Leaves the last piece unsent. `is_open` says that bytes from before this frame must still wait.
    async fn payload(
        &mut self,
        scanner: &mut StreamScanner,
        mask: [u8; 4],
        size: u64,
        is_open: bool,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < size {
            if self.unread.is_empty() {
                if done > 0 {
                    self.send_unless(is_open || scanner.to_hold(self.unsent.len()) > 0).await?;
                }
                if !self.read().await? {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            let piece = self.unread.split_to((size - done).min(self.unread.len() as u64) as usize);
            let masks = mask.iter().cycle().skip((done % 4) as usize);
            let unmasked: Bytes = piece.iter().zip(masks).map(|(byte, mask)| byte ^ mask).collect();
            scanner.push(&unmasked).await.map_err(|stop| self.stop(stop))?;
            self.unsent.extend_from_slice(&piece);
            done += piece.len() as u64;
        }
        Ok(())
    }

    async fn read(&mut self) -> io::Result<bool> {
        self.unread.reserve(READ_SIZE);
        Ok(self.from.read_buf(&mut self.unread).await? > 0)
    }

    async fn send_unless(&mut self, is_open: bool) -> io::Result<()> {
        if is_open && self.unsent.len() <= MAX_HELD {
            return Ok(());
        }
        self.to.write_all_buf(&mut self.unsent).await?;
        self.to.flush().await
    }

    fn stop(&self, stop: ScanError) -> io::Error {
        self.alarm.raise(stop.into_refusal(&self.alarm.state, PLACE));
        io::ErrorKind::PermissionDenied.into()
    }
}
