//! Splits an AWS event stream (`application/vnd.amazon.eventstream`) into whole, checked frames.

use aws_smithy_eventstream::frame::read_message_from;
use bytes::{Bytes, BytesMut};

/// The two lengths and the two checksums.
const MIN_FRAME_BYTES: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub raw: Bytes,
    /// The `:event-type` header. An exception has none.
    pub name: Option<String>,
    /// The `:exception-type` header.
    pub exception: Option<String>,
    pub payload: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a frame in the event stream is corrupt or over the size limit")]
pub struct BadFrame;

#[derive(Debug)]
pub struct Splitter {
    buffer: BytesMut,
    max_frame_bytes: usize,
}

impl Splitter {
    pub fn new(max_frame_bytes: usize) -> Self {
        Self { buffer: BytesMut::new(), max_frame_bytes }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// The next whole frame, if it has arrived. Nothing after an error can be trusted.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, BadFrame> {
        let Some(length) = self.buffer.first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes(*length) as usize;
        if !(MIN_FRAME_BYTES..=self.max_frame_bytes).contains(&length) {
            return Err(BadFrame);
        }
        if self.buffer.len() < length {
            return Ok(None);
        }
        let raw = self.buffer.split_to(length).freeze();
        let message = read_message_from(raw.clone()).map_err(|_| BadFrame)?;
        let header = |name: &str| {
            let header = message.headers().iter().find(|header| header.name().as_str() == name)?;
            Some(header.value().as_string().ok()?.as_str().to_owned())
        };
        let (name, exception) = (header(":event-type"), header(":exception-type"));
        Ok(Some(Frame { raw, name, exception, payload: message.payload().clone() }))
    }
}
