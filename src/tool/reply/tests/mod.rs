//! Each format's replies, through [`ReplyFilter`], split at every byte.

use proptest::prelude::*;
use serde_json::json;

use super::*;

const AWS: &str = "application/vnd.amazon.eventstream";
const NOTICE: &str = "Not run.";

struct Screened {
    calls: Vec<(String, Value)>,
    sent: Vec<u8>,
    error: Option<Unreadable>,
}

struct Case {
    format: Format,
    content_type: &'static str,
    tools: Vec<Arc<ReplyTool>>,
}

fn case(format: Format) -> Case {
    Case { format, content_type: "", tools: Vec::new() }
}

impl Case {
    fn with(mut self, tool: &str) -> Self {
        self.tools.push(Arc::new(toml::from_str(tool).unwrap()));
        self
    }

    fn feed(&self, reply: &[u8], size: usize, ends: bool, denies: impl Fn(&Found) -> bool) -> Screened {
        let mut screen = ReplyFilter::of_body(self.format, self.content_type, self.tools.clone());
        let mut pieces = reply.chunks(size);
        let mut seen = Screened { calls: Vec::new(), sent: Vec::new(), error: None };
        loop {
            match screen.step() {
                Ok(Step::Read) => match pieces.next() {
                    Some(piece) => screen.push(piece),
                    None if ends => screen.end(),
                    None => return seen,
                },
                Ok(Step::Judge(calls)) => {
                    for call in calls {
                        let verdict =
                            if denies(&call) { CallOutcome::Deny(NOTICE.into()) } else { CallOutcome::Allow };
                        screen.decide(call.key, verdict);
                        seen.calls.push((call.name, call.args));
                    }
                }
                Ok(Step::Send(events)) => seen.sent.extend(events.concat()),
                Ok(Step::Done) => return seen,
                Err(error) => return Screened { error: Some(error), ..seen },
            }
        }
    }

    /// The calls in a reply. Allowed, it must keep its bytes, however it is split.
    #[track_caller]
    fn calls(&self, reply: &[u8]) -> Vec<(String, Value)> {
        let [bytewise, whole] = [1, usize::MAX].map(|size| self.feed(reply, size, true, |_| false));
        assert_eq!((&bytewise.error, &whole.error), (&None, &None));
        assert!(bytewise.sent == reply && whole.sent == reply, "{}", String::from_utf8_lossy(&whole.sent));
        assert_eq!(bytewise.calls, whole.calls);
        whole.calls
    }

    /// The reply with every call to `rm` denied.
    #[track_caller]
    fn denying(&self, reply: &[u8]) -> Vec<u8> {
        let [bytewise, whole] =
            [1, usize::MAX].map(|size| self.feed(reply, size, true, |call| call.name == "rm"));
        assert_eq!((whole.error, &bytewise.sent), (None, &whole.sent));
        whole.sent
    }

    #[track_caller]
    fn denying_json(&self, reply: &Value) -> Value {
        serde_json::from_slice(&self.denying(reply.to_string().as_bytes())).unwrap()
    }

    #[track_caller]
    fn denying_events(&self, events: &[Value]) -> Vec<Value> {
        let sent = String::from_utf8(self.denying(&sse(events))).unwrap();
        let data = sent.lines().filter_map(|line| line.strip_prefix("data: "));
        data.map(|data| serde_json::from_str(data).unwrap()).collect()
    }
}

fn sse(events: &[Value]) -> Vec<u8> {
    events.iter().flat_map(|event| format!("data: {event}\n\n").into_bytes()).collect()
}

fn aws(events: &[Value]) -> Vec<u8> {
    let framing = Framing::of_body(Format::Converse, AWS);
    events.iter().flat_map(|event| framing.write(&Event::new(event.clone())).unwrap()).collect()
}

fn call(name: &str, args: Value) -> (String, Value) {
    (name.to_owned(), args)
}

fn chunk(index: u64, delta: Value, finish_reason: Option<&str>) -> Value {
    json!({"choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}]})
}

fn piece(index: u64, name: Option<&str>, arguments: &str) -> Value {
    json!({"tool_calls": [{"index": index, "id": name, "function": {"name": name, "arguments": arguments}}]})
}

fn says(pieces: &[&str]) -> Vec<Value> {
    pieces.iter().map(|text| chunk(0, json!({"content": text}), None)).collect()
}

mod formats;
mod recordings;
mod texts;

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn any_events_end_without_a_panic(format in 0..7_usize, events in prop::collection::vec(any_event(), 0..6)) {
        use Format::*;
        let format = [Chat, Responses, Messages, GenerateContent, Interactions, Converse, Invoke][format];
        let case = case(format).with("name = 'rm'\nfence = '*'");
        let allowed = case.feed(&sse(&events), 7, true, |_| false);
        let denied = case.feed(&sse(&events), 7, true, |_| true);
        prop_assert_eq!(allowed.error, denied.error);
    }
}

/// The formats' own keys and words, in any shape.
fn any_event() -> impl Strategy<Value = Value> {
    #[rustfmt::skip]
    let keys = prop::sample::select(&[
        "type", "choices", "delta", "message", "tool_calls", "function", "function_call", "name", "content", "index",
        "output", "item", "response", "candidates", "parts", "functionCall", "text", "steps", "content_block",
    ][..]);
    let words = ["function_call", "tool_use", "content_block_start", "response.output_item.done", "```a\né"];
    let leaf =
        prop_oneof![prop::sample::select(words.to_vec()).prop_map(Value::from), (0..2).prop_map(Value::from)];
    let object = move |inner| prop::collection::vec((keys.clone(), inner), 0..8).prop_map(Value::from_iter);
    let nested = object.clone();
    object(
        leaf.prop_recursive(5, 64, 6, move |inner| {
            prop_oneof![prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from), nested(inner)]
        })
        .boxed(),
    )
}
