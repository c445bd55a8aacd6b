//! The frames of the Responses API over a WebSocket, where each `response.create` is one call.

use bytes::Bytes;
use http::HeaderMap;
use serde_json::json;

use super::call::ModelCall;
use super::demand::shown;
use super::endpoint::Route;
use super::format::{Format, Progress};
use super::json::Object;
use super::usage::Outcome;
use crate::config::meter::Api;

/// An event that clients skip. Codex gives up on a socket that has had no event for five minutes, pings aside.
pub const KEEP_ALIVE_FRAME: &str = r#"{"type":"keepalive"}"#;

/// A lane is a `stream_id`: calls in different lanes run at the same time.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly every frame is a call, and none is stored")]
pub enum ClientFrame {
    Call {
        call: ModelCall,
        lane: Option<String>,
    },
    Free,
    /// Says why the frame's cost cannot be bounded.
    Unmeterable(String),
}

#[derive(Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "a box would cost an allocation for each finished call")]
pub enum ServerFrame {
    Started {
        lane: Option<String>,
        id: String,
    },
    Finished {
        lane: Option<String>,
        outcome: Outcome,
    },
    /// An error. It means that nothing was billed only if the lane's call had not started.
    Rejected {
        lane: Option<String>,
    },
    Other {
        lane: Option<String>,
    },
}

impl ServerFrame {
    pub fn lane(&self) -> Option<&String> {
        let (Self::Started { lane, .. }
        | Self::Finished { lane, .. }
        | Self::Rejected { lane }
        | Self::Other { lane }) = self;
        lane.as_ref()
    }
}

pub fn client_frame(route: &Route, frame: Bytes) -> Result<ClientFrame, String> {
    let object = Object::parse(&frame)?;
    let kind = object.name("type")?.ok_or("the frame has no `type`")?;
    let lane = object.name("stream_id")?.map(String::from);
    let why = match kind.as_ref() {
        "response.create" => {
            let mut call = ModelCall::parse(route, &HeaderMap::new(), frame.clone())?;
            // The count goes over HTTP, where a response that only this socket holds is not known.
            call.demand.uncountable |= call.demand.continues.is_some();
            return Ok(ClientFrame::Call { call, lane });
        }
        "response.cancel" => return Ok(ClientFrame::Free),
        "response.steer" => "can start another response with no `response.create` to reserve for",
        "response.inject" => "adds input to a response whose cost has already been reserved",
        _ => "is not a frame whose cost is known",
    };
    Ok(ClientFrame::Unmeterable(format!("`{}` {why}", shown(&kind))))
}

pub fn server_frame(frame: &[u8]) -> ServerFrame {
    let Ok(object) = Object::parse(frame) else { return ServerFrame::Other { lane: None } };
    let lane = object.text("stream_id");
    let outcome = || {
        let mut progress = Progress::default();
        Format::Responses.read_reply(&object, &mut progress);
        progress.into_outcome(false)
    };
    match object.text("type").as_deref() {
        Some("response.created") if let Some(id) = outcome().id => ServerFrame::Started { lane, id },
        Some("response.completed" | "response.incomplete" | "response.failed" | "response.cancelled") => {
            ServerFrame::Finished { lane, outcome: outcome() }
        }
        Some("error") => ServerFrame::Rejected { lane },
        _ => ServerFrame::Other { lane },
    }
}

/// A refusal in the shape of the server's own.
pub fn error_frame(status: u16, code: &str, message: &str, lane: Option<&str>) -> String {
    let mut frame = Api::OpenAi.error_body(status, code, message);
    if let Some(members) = frame.as_object_mut() {
        members.extend([("type".to_owned(), json!("error")), ("status".to_owned(), json!(status))]);
        members.extend(lane.map(|lane| ("stream_id".to_owned(), json!(lane))));
    }
    frame.to_string()
}
