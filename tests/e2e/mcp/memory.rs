//! An event is kept until it is whole, and counts against its run meanwhile.

use super::*;
use crate::budget::socket::{HOLD, fill_memory};

fn event(size: usize) -> String {
    format!("data: {}\n\n", "x".repeat(size))
}

#[tokio::test]
async fn a_stream_is_broken_off_when_its_event_outgrows_the_runs_memory() {
    let origin = Origin::new(Transport::Tls, async |seen: Seen| {
        // As many bytes either way. What has been passed on is not counted again.
        let events = if seen.target == "/one" { event(8 << 20) } else { event(256 << 10).repeat(32) };
        respond(200, &[("content-type", "text/event-stream")], full(events))
    });
    let rules = HOLD.replace('[', "[{ action = 'allow', host = 'api.test', method = 'GET' }, ");
    let gate = Gateway::with(&format!("approvals.unattended = 'wait'\n{rules}"), &origin.await).await;
    let read = async |path: &str| {
        let call = get(&format!("https://api.test/{path}")).header("mcp-session-id", "1");
        drain(gate.agent.stream(Http::One, call).await.into_body()).await.ok()
    };
    assert_eq!(read("one").await, Some(event(8 << 20).len()));

    let _held = fill_memory(&gate).await;

    assert_eq!(read("many").await, Some(32 * event(256 << 10).len()));
    assert_eq!(read("one").await, None);
    assert_contains(gate.audited_requests(3).await[2]["message"].to_string(), "already hold 512 MiB");
}
