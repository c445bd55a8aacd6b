//! Judging the tool calls in the responses on a WebSocket.

use std::collections::HashMap;

use tokio_tungstenite::tungstenite::Message;

use super::context::ReplyContext;
use super::decide_all;
use super::tap::Tap;
use crate::base::refusal::Refusal;
use crate::provider::{Format, ServerFrame};
use crate::proxy::exchange::error_format;
use crate::proxy::state::held_replies::unreadable;
use crate::tool::reply::{ReplyFilter, Step};

/// What the meter found out about a server's event.
pub struct Observed {
    pub event: ServerFrame,
    /// That of the call which the event answers.
    pub tools: ReplyContext,
}

/// The response that each lane is in the middle of.
#[derive(Default)]
pub struct SocketReplies(HashMap<Option<String>, (ReplyContext, Reading)>);

enum Reading {
    Judged(Box<ReplyFilter>),
    /// No rule could apply.
    Recorded(Box<Tap>),
    Unread,
}

impl Reading {
    fn of(tools: &ReplyContext) -> Self {
        if tools.watches_replies() {
            return Self::Judged(ReplyFilter::of_messages(Format::Responses, tools.reply_tools()).into());
        }
        let recorded = |request| Self::Recorded(Tap::for_messages(request, tools.reply_tools()).into());
        tools.for_tap().map_or(Self::Unread, recorded)
    }
}

impl SocketReplies {
    /// The messages that the client may have now, or the error event with which the socket must close.
    pub async fn pass(&mut self, message: Message, observed: Observed) -> Result<Vec<Message>, String> {
        let Observed { event, tools } = observed;
        // An error may be about anything that the client sent, so it does not wait behind a call.
        if matches!(event, ServerFrame::Rejected { .. }) {
            return Ok(vec![message]);
        }
        let lane = event.lane().cloned();
        let begun = self.0.remove(&lane).filter(|_| !matches!(event, ServerFrame::Started { .. }));
        let is_under_way = begun.is_some() || matches!(event, ServerFrame::Started { .. });
        let (tools, mut reading) = begun.unwrap_or_else(|| {
            let reading = Reading::of(&tools);
            (tools, reading)
        });
        let (passed, has_state) = match &mut reading {
            Reading::Judged(filter) => (filtered(filter, &tools, message).await, true),
            Reading::Recorded(tap) => {
                tap.push(&message.clone().into_data());
                (Ok(vec![message]), tap.has_found_call())
            }
            Reading::Unread => (Ok(vec![message]), false),
        };
        let passed = passed.map_err(|refused| error_format::as_frame(&refused, lane.as_deref()))?;
        if !matches!(event, ServerFrame::Finished { .. }) && (is_under_way || has_state) {
            self.0.insert(lane, (tools, reading));
        }
        Ok(passed)
    }
}

async fn filtered(
    filter: &mut ReplyFilter,
    tools: &ReplyContext,
    message: Message,
) -> Result<Vec<Message>, Refusal> {
    filter.push(&message.into_data());
    let mut passed = Vec::new();
    loop {
        match tools
            .compute(filter.backlog(), || filter.step())
            .await
            .map_err(|why| tools.note(unreadable(&why)))?
        {
            Step::Read | Step::Done => return Ok(passed),
            Step::Judge(calls) => decide_all(tools, filter, calls).await?,
            Step::Send(events) => {
                tools.remember_denied(filter);
                passed.extend(
                    events.iter().map(|event| Message::text(String::from_utf8_lossy(event).into_owned())),
                );
            }
        }
    }
}
