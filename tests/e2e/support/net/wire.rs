//! HTTP/1 byte by byte, for what a well-behaved library would not send or would hide.

use http::{HeaderMap, HeaderName};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::{Content, Reply, patiently};

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send + Sync {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Io for T {}

/// One end of a connection, with or without TLS.
pub struct Wire(pub BufReader<Box<dyn Io>>);

impl Wire {
    pub fn new(io: impl Io + 'static) -> Self {
        Self(BufReader::new(Box::new(io)))
    }

    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.write_all(bytes.as_ref()).await.unwrap();
        self.0.flush().await.unwrap();
    }

    /// Sends `request` and reads the reply.
    pub async fn exchange(&mut self, request: impl AsRef<[u8]>) -> Reply {
        self.send(request).await;
        self.reply().await
    }

    /// Reads up to the blank line that ends a head. What it returns is empty if the peer has hung up.
    pub async fn head(&mut self) -> String {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            match self.line().await {
                line if line.is_empty() => break,
                line => head += &line,
            }
        }
        head
    }

    /// Reads a reply that has no body, whatever its headers say.
    pub async fn reply_head(&mut self) -> Reply {
        let head = self.head().await;
        let status = head.strip_prefix("HTTP/1.").and_then(|rest| rest.get(2..5)?.parse().ok());
        let status = status.unwrap_or_else(|| panic!("not the head of a reply: {head:?}"));
        let headers: HeaderMap = (head.lines().skip(1).filter_map(|line| line.split_once(':')))
            .map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.trim().parse().unwrap()))
            .collect();
        Reply { status, content: Content { headers, ..Content::default() } }
    }

    pub async fn reply(&mut self) -> Reply {
        let mut reply = self.reply_head().await;
        let body = match reply.header("content-length") {
            Some(length) => self.exactly(length.parse().unwrap()).await,
            None if reply.header("transfer-encoding").is_some() => self.chunks().await,
            None => self.rest().await,
        };
        reply.content.body = body.into();
        reply
    }

    pub async fn exactly(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        patiently("more bytes", self.0.read_exact(&mut bytes)).await.unwrap();
        bytes
    }

    /// Reads until the peer hangs up, cleanly or not.
    pub async fn rest(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        patiently("the peer to hang up", self.0.read_to_end(&mut bytes)).await.ok();
        bytes
    }

    async fn line(&mut self) -> String {
        let mut line = String::new();
        patiently("a line", self.0.read_line(&mut line)).await.ok();
        line
    }

    async fn chunks(&mut self) -> Vec<u8> {
        let mut body = Vec::new();
        loop {
            let size = usize::from_str_radix(self.line().await.trim(), 16).unwrap();
            body.extend(self.exactly(size).await);
            assert_eq!(self.line().await, "\r\n");
            if size == 0 {
                return body;
            }
        }
    }
}
