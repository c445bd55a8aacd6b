//! A reply has the same tool calls however it arrives, and what is passed on holds only those that were allowed.

use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};
use tollgate::config::tool_server::ReplyTool;
use tollgate::provider::Format;
use tollgate::tool::reply::{CallOutcome, ReplyFilter, Step};

use super::cuts::chunks;
use super::models::{reply, route};

static IN_TEXT: LazyLock<Vec<Arc<ReplyTool>>> = LazyLock::new(|| {
    let tools = json!([{"name": "rm", "fence": "sh"}, {"name": "run", "json_field": "code"}]);
    serde_json::from_value(tools).unwrap()
});

#[derive(Debug, Default, PartialEq)]
struct Screened {
    calls: Vec<(String, Value)>,
    sent: Vec<u8>,
    is_whole: bool,
}

pub fn check(input: &[u8]) {
    let [format, framing, text @ ..] = input else { return };
    let (format, (content_type, body)) = (route(*format).format(), reply(*framing, text));
    let screen = |chunks: &[&[u8]], denies: fn(&str) -> bool| screen(format, content_type, chunks, denies);

    let (allowed, in_chunks) = (screen(&[&body], |_| false), screen(&chunks(&body), |_| false));
    assert_eq!((&allowed.calls, allowed.is_whole), (&in_chunks.calls, in_chunks.is_whole));
    assert!(allowed.sent == in_chunks.sent || !allowed.is_whole);
    let names = |it: &Screened| it.calls.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>();
    if allowed.sent != body {
        assert!(
            names(&screen(&[&allowed.sent], |_| false)).iter().all(|name| names(&allowed).contains(name))
        );
    }
    if allowed.calls.is_empty() {
        return;
    }

    let all_denied = screen(&[&body], |_| true);
    assert_eq!(screen(&[&all_denied.sent], |_| false).calls, [], "{}", all_denied.sent.escape_ascii());
    let one_denied = screen(&[&body], |name| name == "rm");
    let left = names(&screen(&[&one_denied.sent], |_| false));
    assert!(!left.contains(&"rm".into()), "{}", one_denied.sent.escape_ascii());
}

fn screen(format: Format, content_type: &str, chunks: &[&[u8]], denies: fn(&str) -> bool) -> Screened {
    let mut screen = ReplyFilter::of_body(format, content_type, IN_TEXT.clone());
    let (mut chunks, mut seen) = (chunks.iter(), Screened::default());
    loop {
        match screen.step() {
            Ok(Step::Read) => match chunks.next() {
                Some(chunk) => screen.push(chunk),
                None => screen.end(),
            },
            Ok(Step::Judge(calls)) => {
                for call in calls {
                    let verdict =
                        if denies(&call.name) { CallOutcome::Deny("No.".into()) } else { CallOutcome::Allow };
                    screen.decide(call.key, verdict);
                    seen.calls.push((call.name, call.args));
                }
            }
            Ok(Step::Send(events)) => seen.sent.extend(events.concat()),
            Ok(Step::Done) => return Screened { is_whole: true, ..seen },
            Err(_) => return seen,
        }
    }
}
