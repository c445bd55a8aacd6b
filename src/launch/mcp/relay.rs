//! Passing lines between an MCP client and its server. They keep their order, except that one which waits for a
//! person steps aside.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use serde_json::{Value, json};
use tokio::io::{self, AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, Stdout};
use tokio::net::unix::pipe;
use tokio::sync::Mutex;

use super::link::{LineOutcome, Link, Submitted};
use crate::base::text::byte_size;
use crate::proxy::body::buffer::MAX_BODY;
use crate::tool::mcp::{Messages, error_answer};
use crate::tool::mcp_outline::{self, Outliner};
use crate::tool::mcp_server;

/// Standard output, which both directions write to.
#[derive(Clone)]
pub struct Client(Arc<Mutex<Stdout>>);

impl Default for Client {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(io::stdout())))
    }
}

impl Client {
    async fn send(&self, line: &[u8]) -> io::Result<()> {
        write_line(&mut *self.0.lock().await, line).await
    }

    async fn answer(&self, why: &str, answers: impl IntoIterator<Item = Value>) -> io::Result<()> {
        tracing::warn!("{}", why.trim_start_matches("Tollgate: "));
        for answer in answers {
            self.send(answer.to_string().as_bytes()).await?;
        }
        Ok(())
    }
}

/// Ends when the client closes its end. Calls that are still held are then given up, and the server reads EOF.
pub async fn to_server(link: Link, mut server: pipe::Sender, client: Client) -> io::Result<()> {
    let mut lines = Judged::new(io::stdin(), link, "to-server");
    let mut cancelled = HashSet::new();
    while let Some((line, mut verdict)) = lines.next().await? {
        // The gate may have released a call a moment before it saw the cancellation.
        if !(lines.held.is_empty() && cancelled.is_empty())
            && let Some(messages) = parse(&line)
        {
            match messages.request_ids().as_slice() {
                [id] if cancelled.remove(id) => continue,
                ids if ids.iter().any(|id| cancelled.contains(id)) => {
                    verdict = LineOutcome::Refused("Tollgate: a call in this batch was cancelled.".into());
                }
                _ => cancelled.extend(messages.cancelled_ids()),
            }
        }
        if lines.held.is_empty() {
            cancelled.clear();
        }
        match verdict {
            LineOutcome::Pass => write_line(&mut server, &line).await?,
            LineOutcome::Instead(answer) => client.send(&answer).await?,
            LineOutcome::Refused(why) => client.answer(&why, refusal_of(&line, &why)).await?,
        }
    }
    Ok(())
}

pub async fn to_client(link: Link, server: pipe::Receiver, client: Client) -> io::Result<()> {
    let mut lines = Judged::new(server, link, "to-client");
    while let Some((line, verdict)) = lines.next().await? {
        match verdict {
            LineOutcome::Pass => client.send(&line).await?,
            LineOutcome::Instead(message) => client.send(&message).await?,
            LineOutcome::Refused(why) => {
                client.answer(&why, mcp_server::in_place_of(&mcp_outline::of(&line), &why)).await?;
            }
        }
    }
    Ok(())
}

fn parse(line: &[u8]) -> Option<Messages> {
    Messages::new(serde_json::from_slice(line).ok()?).ok()
}

fn refusal_of(line: &[u8], why: &str) -> Option<Value> {
    let malformed = || {
        let id = mcp_outline::of(line).into_iter().find_map(|message| message.id);
        Some(error_answer(&id.unwrap_or_default(), why))
    };
    parse(line).map_or_else(malformed, |messages| messages.refusal(why, false))
}

/// A short line in place of one that is too long to keep, with only what it takes to answer it.
fn abridged(outliner: Outliner) -> Vec<u8> {
    let messages = outliner.finish().into_iter().filter(|message| message.id.is_some());
    let mut short: Vec<Value> = messages
        .map(|message| match message.method {
            Some(method) => json!({"id": message.id, "method": method, "params": {"name": ""}}),
            None => json!({"id": message.id, "result": {}}),
        })
        .collect();
    let line = if short.len() > 1 { short.into() } else { short.pop().unwrap_or_default() };
    line.to_string().into()
}

async fn write_line(to: &mut (impl AsyncWrite + Unpin), line: &[u8]) -> io::Result<()> {
    to.write_all(&[line, b"\n"].concat()).await?;
    to.flush().await
}

/// The lines of one direction, each with the gate's verdict.
struct Judged<R> {
    lines: Lines<R>,
    link: Link,
    step: &'static str,
    held: FuturesUnordered<BoxFuture<'static, (Bytes, LineOutcome)>>,
}

impl<R: AsyncRead + Unpin> Judged<R> {
    fn new(from: R, link: Link, step: &'static str) -> Self {
        let lines =
            Lines { from: BufReader::with_capacity(64 << 10, from), start: Vec::new(), too_long: None };
        Self { lines, link, step, held: FuturesUnordered::new() }
    }

    async fn next(&mut self) -> io::Result<Option<(Bytes, LineOutcome)>> {
        loop {
            let line = tokio::select! {
                Some(decided) = self.held.next() => return Ok(Some(decided)),
                line = self.lines.next() => line?,
            };
            let line = match line {
                None => return Ok(None),
                Some(Line::Whole(line)) => line,
                Some(Line::TooLong(outliner)) => {
                    let why = format!("Tollgate: an MCP message may hold {}.", byte_size(MAX_BODY));
                    return Ok(Some((abridged(*outliner).into(), LineOutcome::Refused(why))));
                }
            };
            match self.link.submit(self.step, line.clone()).await {
                Submitted::Decided(verdict) => return Ok(Some((line, verdict))),
                Submitted::Held(verdict) => self.held.push(verdict.map(|verdict| (line, verdict)).boxed()),
            }
        }
    }
}

struct Lines<R> {
    from: BufReader<R>,
    start: Vec<u8>,
    /// Takes the place of `start` past the limit, since the id may come last.
    too_long: Option<Box<Outliner>>,
}

enum Line {
    Whole(Bytes),
    TooLong(Box<Outliner>),
}

impl<R: AsyncRead + Unpin> Lines<R> {
    /// The next that is not blank. It is safe to cancel.
    async fn next(&mut self) -> io::Result<Option<Line>> {
        loop {
            let chunk = self.from.fill_buf().await?;
            let (end, is_last) = (memchr::memchr(b'\n', chunk), chunk.is_empty());
            let length = end.unwrap_or(chunk.len());
            // To JSON a carriage return is a space. To Python it ends the line, and so could hide a second message.
            let part = chunk.iter().map(|&byte| if byte == b'\r' { b' ' } else { byte });
            self.start.extend(part.take(length));
            if self.too_long.is_some() || self.start.len() > MAX_BODY {
                self.too_long.get_or_insert_default().push(&std::mem::take(&mut self.start));
            }
            self.from.consume(length + usize::from(end.is_some()));
            if end.is_some() || is_last {
                let line = std::mem::take(&mut self.start);
                if let Some(outliner) = self.too_long.take() {
                    return Ok(Some(Line::TooLong(outliner)));
                } else if !line.trim_ascii().is_empty() {
                    return Ok(Some(Line::Whole(line.into())));
                } else if is_last {
                    return Ok(None);
                }
            }
        }
    }
}
