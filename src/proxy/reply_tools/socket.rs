//! Judging the tool calls in the responses on a WebSocket.

use std::collections::HashMap;

use tokio_tungstenite::tungstenite::Message;

use super::{as_tool_call, unreadable, verdict};
use crate::base::refusal::Refusal;
use crate::provider::{Format, ServerFrame};
use crate::proxy::refusal;
use crate::proxy::tool_gate::ToolGate;
use crate::tool::reply::{ReplyFilter, Step};

/// What the meter found out about a server's event.
pub struct Observed {
    pub event: ServerFrame,
    /// That of the call which the event answers.
    pub tools: ToolGate,
}

/// The response that each lane is in the middle of. It has no screen if no rule could apply.
#[derive(Default)]
pub struct SocketReplies(HashMap<Option<String>, (ToolGate, Option<ReplyFilter>)>);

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
        let (tools, mut screen) = begun.unwrap_or_else(|| {
            let screen = tools
                .watches_replies()
                .then(|| ReplyFilter::of_messages(Format::Responses, tools.reply_tools()));
            (tools, screen)
        });
        let passed = match &mut screen {
            Some(screen) => screened(screen, &tools, message).await,
            None => Ok(vec![message]),
        };
        let passed = passed.map_err(|refused| refusal::as_frame(&refused, lane.as_deref()))?;
        if !matches!(event, ServerFrame::Finished { .. }) && (is_under_way || screen.is_some()) {
            self.0.insert(lane, (tools, screen));
        }
        Ok(passed)
    }
}

async fn screened(
    screen: &mut ReplyFilter,
    tools: &ToolGate,
    message: Message,
) -> Result<Vec<Message>, Refusal> {
    screen.push(&message.into_data());
    let mut passed = Vec::new();
    loop {
        match tools
            .turn(screen.backlog())
            .await
            .run(|| screen.step())
            .map_err(|why| tools.note(unreadable(&why)))?
        {
            Step::Read | Step::Done => return Ok(passed),
            Step::Judge(calls) => {
                for call in calls {
                    screen.decide(call.key, verdict(tools, as_tool_call(tools, call), || false).await?);
                }
            }
            Step::Send(events) => {
                passed.extend(
                    events.iter().map(|event| Message::text(String::from_utf8_lossy(event).into_owned())),
                );
            }
        }
    }
}
