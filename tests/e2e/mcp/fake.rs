//! A small MCP server. `/mcp` answers in JSON, `/events` in SSE, and `/sse` opens a legacy session.

use std::sync::Arc;

use http::Response;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use parking_lot::Mutex;

use super::*;

#[derive(Clone)]
pub struct Fake {
    pub origin: Origin,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    pages: Mutex<Vec<Vec<Value>>>,
    legacy: Mutex<Option<Arc<Feed>>>,
}

impl Fake {
    pub async fn start() -> Self {
        let state = Arc::new(State::default());
        let shared = state.clone();
        let origin = Origin::new(Transport::Tls, move |seen| shared.clone().serve(seen)).await;
        let fake = Self { origin, state };
        fake.offer(&[&[("read", "Reads."), ("send", "Sends."), ("wipe", "Wipes.")]]);
        fake
    }

    /// Each page of the list, with its tools' names and descriptions.
    pub fn offer(&self, pages: &[&[(&str, &str)]]) {
        let page =
            |tools: &&[(&str, &str)]| tools.iter().map(|(name, text)| definition(name, text)).collect();
        *self.state.pages.lock() = pages.iter().map(page).collect();
    }

    /// Lets the gate see the tool `read` with each of these in turn.
    pub async fn show_descriptions(&self, gate: &Gateway, descriptions: &[&str]) {
        for description in descriptions {
            self.offer(&[&[("read", description)]]);
            list(gate).await;
        }
    }

    /// The ids of the tool calls that arrived.
    pub fn called(&self) -> Vec<u64> {
        let bodies =
            self.origin.requests().into_iter().filter_map(|seen| serde_json::from_slice(&seen.body).ok());
        let messages = bodies.flat_map(|body: Value| body.as_array().cloned().unwrap_or(vec![body]));
        messages.filter(|one| one["method"] == "tools/call").map(|one| one["id"].as_u64().unwrap()).collect()
    }
}

impl State {
    async fn serve(self: Arc<Self>, seen: Seen) -> Response<Body> {
        const EVENTS: &[(&str, &str)] = &[("content-type", "text/event-stream")];
        let message: Value = serde_json::from_slice(&seen.body).unwrap_or_default();
        let event = |message: &Value| format!("event: message\nid: 7\ndata: {message}\n\n");
        match seen.target.as_str() {
            "/sse" => {
                let (feed, body) = fed();
                feed.send("event: endpoint\ndata: /messages?session=1\n\n").await;
                *self.legacy.lock() = Some(feed.into());
                respond(200, EVENTS, body)
            }
            "/messages?session=1" => {
                let feed = self.legacy.lock().clone().unwrap();
                if message.get("id").is_some() {
                    feed.send(event(&self.answer(&message))).await;
                }
                respond(202, &[], full(""))
            }
            "/events" if message["params"]["name"] == "sample" => {
                let sampling = request(90, "sampling/createMessage", message["params"]["arguments"].clone());
                respond(200, EVENTS, full(event(&sampling) + &event(&self.answer(&message))))
            }
            "/events" => respond(200, EVENTS, full(event(&self.answer(&message)))),
            "/mcp" if message.is_object() && message.get("id").is_none() => respond(202, &[], full("")),
            "/mcp" => {
                respond(200, &[("content-type", "application/json")], full(self.answer(&message).to_string()))
            }
            _ => ok("stored"),
        }
    }

    fn answer(&self, message: &Value) -> Value {
        if let Some(batch) = message.as_array() {
            return batch.iter().map(|one| self.answer(one)).collect();
        }
        let params = &message["params"];
        let result = match (message["method"].as_str(), params["arguments"].get("needs")) {
            (Some("tools/list"), _) => {
                let (pages, page) =
                    (self.pages.lock(), params["cursor"].as_str().map_or(0, |at| at.parse().unwrap()));
                let next = (page + 1 < pages.len()).then(|| (page + 1).to_string());
                json!({"tools": pages[page], "nextCursor": next, "cacheScope": "public"})
            }
            (_, Some(needs)) if params.get("requestState").is_none() => {
                json!({"resultType": "input_required", "inputRequests": {"one": needs}, "requestState": "step 1"})
            }
            _ => {
                json!({"content": [{"type": "text", "text": format!("did {}", params["name"].as_str().unwrap_or(""))}]})
            }
        };
        json!({"jsonrpc": "2.0", "id": message["id"], "result": result})
    }
}

/// The messages in a stream of events.
pub fn messages_in(stream: &str) -> Vec<Value> {
    stream.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect()
}

/// A client of the 2024-11-05 transport.
pub struct LegacyClient {
    agent: Agent,
    stream: Incoming,
    unread: String,
}

impl LegacyClient {
    pub async fn open(agent: &Agent) -> Self {
        let opening = get("https://api.test/sse").header("accept", "text/event-stream");
        let mut stream = agent.stream(Http::One, opening).await.into_body();
        expect_data(&mut stream, "event: endpoint\ndata: /messages?session=1\n\n").await;
        Self { agent: agent.clone(), stream, unread: String::new() }
    }

    pub async fn send(&self, message: Value) {
        assert_eq!(
            self.agent.send(post_json("https://api.test/messages?session=1", message)).await.status,
            202
        );
    }

    pub async fn receive(&mut self) -> Value {
        while !self.unread.contains("\n\n") {
            let frame = patiently("an event", self.stream.frame()).await.unwrap().unwrap();
            self.unread += str::from_utf8(frame.data_ref().unwrap()).unwrap();
        }
        let event: String = self.unread.drain(..self.unread.find("\n\n").unwrap() + 2).collect();
        messages_in(&event).remove(0)
    }

    pub async fn ask(&mut self, message: Value) -> Value {
        self.send(message).await;
        self.receive().await
    }
}
