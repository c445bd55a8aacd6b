//! The limits in `docs/limits.md` that an agent or a server can reach, and Tollgate's memory when they are passed.
//!
//! Others are tested beside their subject: connections in `shares`, a run's approvals in `resends`, WebSockets in
//! `budget::socket`, decompression bombs in `scrubbing`, stdio in `mcp::stdio`, and the admin API in `admin_access`.

mod counts;
mod heads;
mod replies;
mod requests;

use bytes::Bytes;

use crate::support::*;

const POLICY: &str = "
    limits.budget_usd = 100000
    approvals.expire = '1s'
    rule = [
        { action = 'allow', tool = 'graphql.mutation', when = 'has(args.fields)' },
        { action = 'allow', tool = ['git.push', 'fetch_url'] },
        { action = 'deny', tool = ['graphql.mutation', 'rm'] },
        { action = 'allow', host = 'api.test', path = '/judged', when = 'size(request.json) > 0' },
        { action = 'allow', host = 'api.test', path = '/pinned', pin = true },
        { action = 'allow', host = 'api.test', path = ['/mcp', '/graphql', '/site.git/*'] },
    ]";

const MIB: usize = 1 << 20;

struct Limit<Input> {
    what: &'static str,
    /// What passes, what is just past the limit, and what is far past it.
    sizes: [usize; 3],
    input: Input,
    /// Part of the status, reason and body, or of [`BROKEN_OFF`].
    refusal: [&'static str; 2],
}

const BROKEN_OFF: &str = "200 broken off";

/// Sends each size of each limit. The refused ones go first, and must not take Tollgate past `cap` MiB.
async fn assert_limits<Input>(
    gate: &Gateway,
    limits: &[Limit<Input>],
    cap: usize,
    call: impl Fn(usize, usize) -> Call,
) {
    let outcome = async |row, size| {
        let (head, body) = gate.agent.stream(Http::One, call(row, size)).await.into_parts();
        let Some(reason) = head.headers.get("tollgate-reason").cloned() else {
            let ending = if drain(body).await.is_ok() { "whole" } else { "broken off" };
            return format!("{} {ending}", head.status.as_u16());
        };
        let content = Content::collect(head.headers, body).await.unwrap();
        format!("{} {}: {}", head.status.as_u16(), reason.to_str().unwrap(), content.text())
    };
    let mut wrong = Vec::new();
    for (row, Limit { what, sizes, refusal, .. }) in limits.iter().enumerate() {
        for &size in &sizes[1..] {
            let found = outcome(row, size).await;
            if !refusal.iter().all(|part| found.contains(part)) {
                wrong.push(format!("{what}, {size}: {found:.400}"));
            }
            assert_peak_under(gate, cap, what);
        }
    }
    for (row, Limit { what, sizes: [size, ..], .. }) in limits.iter().enumerate() {
        let found = outcome(row, *size).await;
        if found != "200 whole" {
            wrong.push(format!("{what}, {size}: {found:.400}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[track_caller]
fn assert_peak_under(gate: &Gateway, cap: usize, what: &str) {
    let peak = gate.server.process.memory("VmHWM") >> 10;
    println!("{peak} MiB at most, after {what}");
    assert!(peak < cap, "{what} took Tollgate to {peak} MiB");
}

fn list(item: &str, count: usize) -> String {
    format!("[{}{item}]", format!("{item},").repeat(count - 1))
}

/// `size` bytes in all, of which the test never holds more than one MiB: `start`, letters, and `end`.
fn padded(start: &'static str, size: usize, end: &'static str) -> Body {
    scripted(async move |feed| {
        let (letters, mut left) = (Bytes::from(vec![b'x'; MIB]), size - start.len() - end.len());
        feed.send(start).await;
        while left > 0 && feed.send(letters.slice(..left.min(MIB))).await {
            left -= left.min(MIB);
        }
        feed.send(end).await;
    })
}

/// The JSON `[0]` under so many layers, and its `Content-Encoding`.
fn layered(layers: usize) -> (Body, String) {
    (full((0..layers).fold(b"[0]".to_vec(), |inner, _| gzip(&inner))), vec!["gzip"; layers].join(", "))
}

/// The JSON `[0]` in a zstd frame that asks for a window of two to this power (RFC 8878, section 3.1.1).
fn zstd_with_window(power: usize) -> Vec<u8> {
    [&[0x28, 0xb5, 0x2f, 0xfd, 0, (power as u8 - 10) << 3, 3 << 3 | 1, 0, 0], &b"[0]"[..]].concat()
}
