//! An approval in Block Kit. Whatever an agent could have written goes only into `plain_text`.

use serde_json::{Value, json};

use crate::approval::{Answer, Approval, Scope, State, card, decide};
use crate::base::clock::roughly;
use crate::base::redact;
use crate::base::text::{shorten, visible};
use crate::notify::view::View;

pub const APPROVE: &str = "approve";
pub const APPROVE_FOR_RUN: &str = "approve_for_run";
pub const DENY: &str = "deny";
pub const REASON: &str = "reason";

/// Slack takes 3,000 characters in a section.
const SECTION: usize = 2900;
const MAX_REQUEST_SECTIONS: usize = 3;
const TOO_LONG: &str = "The request is too long for Slack. Read and approve it in the console.";
const MASKED: &str = "What may be a secret is shown as ***. Read and approve the request in the console.";

pub fn about(view: &View, link: &str) -> Value {
    let approval: &Approval = &view.approval;
    let Approval { id, run, question, .. } = approval;
    let title = match approval.state {
        State::Pending => "A call needs approval",
        State::Approved => "Approved",
        State::Denied => "Denied",
        State::Expired => "Expired",
        State::Void => "No longer needed",
    };
    let lead: Vec<_> =
        [&question.summary].into_iter().chain(&question.notes).map(|line| visible(line)).collect();
    let request = approval.request.as_ref().map(card::request_text).unwrap_or_default();
    // Each line is prefixed with a bar, so that it cannot be mistaken for Tollgate's own text.
    let request = shorten(&request, SECTION * MAX_REQUEST_SECTIONS).replace('\n', "\n| ");
    let mut shown = [sections(&lead.join("\n")), sections(&format!("| {request}"))];
    let is_whole = shown.iter().all(|part| part.len() <= MAX_REQUEST_SECTIONS) && approval.request.is_some();
    if !is_whole {
        shown[0].truncate(1);
        shown[1] = sections(TOO_LONG);
    } else if view.hides_content && approval.state == State::Pending {
        shown[1].extend(sections(MASKED));
    }
    let mut blocks = vec![json!({"type": "header", "text": plain(title)})];
    blocks.extend(shown.join(&json!({"type": "divider"})));
    blocks.push(json!({"type": "divider"}));
    blocks.extend(sections(&standing(approval)).into_iter().take(1));
    if approval.state == State::Pending {
        blocks.extend(controls(approval, is_whole && !view.hides_content));
    }
    let footer = format!("{id} of {run} · <{link}|Open in the console>");
    blocks
        .push(json!({"type": "context", "elements": [{"type": "mrkdwn", "text": footer, "verbatim": true}]}));
    // Slack reads `text` as markup, so it holds nothing of the agent's.
    json!({"text": format!("{title}: {id}"), "blocks": blocks})
}

/// A message that only `user` sees.
pub fn note(title: &str, text: &str, channel: &Value, user: &str) -> Value {
    let blocks = sections(&visible(&shorten(&redact::text(text), 400)));
    json!({"channel": channel, "user": user, "text": title, "blocks": blocks})
}

fn standing(approval: &Approval) -> String {
    let outcome = decide::outcome(approval);
    let text = match approval.decision.as_ref().map(|decision| &decision.answer) {
        Some(Answer::Approve { scope: Scope::Run }) => format!("It was {outcome}, for the rest of the run."),
        Some(Answer::Deny { reason: Some(reason) }) => format!("It was {outcome}: {reason}"),
        Some(_) => format!("It was {outcome}."),
        None if approval.state != State::Pending => format!("Nothing was sent: {outcome}."),
        None => {
            let wait = roughly(approval.expires_at.since(approval.created_at));
            let covered =
                card::covered(approval).map(|what| format!(" Approving for the run covers {what}."));
            format!("It expires {wait} after it was asked.{}", covered.unwrap_or_default())
        }
    };
    visible(&text).into_owned()
}

/// The buttons. There is none to approve unless the message shows the whole request.
fn controls(approval: &Approval, is_whole: bool) -> [Value; 2] {
    let button = |action: &str, label: &str, style: Option<&str>| {
        let mut button =
            json!({"type": "button", "action_id": action, "text": plain(label), "value": approval.id});
        style.into_iter().for_each(|style| button["style"] = style.into());
        button
    };
    let offers_run = is_whole && !approval.question.concerns.is_empty();
    let buttons = [
        is_whole.then(|| button(APPROVE, "Approve once", Some("primary"))),
        offers_run.then(|| button(APPROVE_FOR_RUN, "Approve for the run", None)),
        Some(button(DENY, "Deny", Some("danger"))),
    ];
    let field = json!({"type": "plain_text_input", "action_id": REASON, "max_length": decide::MAX_REASON});
    let label = plain("If you deny it, a reason for the agent");
    [
        json!({"type": "input", "block_id": REASON, "optional": true, "label": label, "element": field}),
        json!({"type": "actions", "elements": buttons.into_iter().flatten().collect::<Vec<_>>()}),
    ]
}

fn plain(text: &str) -> Value {
    json!({"type": "plain_text", "text": text, "emoji": false})
}

/// Escapes Slack's three control characters, and cuts between characters so that no escape is split.
fn sections(text: &str) -> Vec<Value> {
    let (mut parts, mut part) = (Vec::new(), String::new());
    for c in text.chars() {
        if part.len() >= SECTION {
            parts.push(std::mem::replace(&mut part, ": ".into()));
        }
        match c {
            '&' => part.push_str("&amp;"),
            '<' => part.push_str("&lt;"),
            '>' => part.push_str("&gt;"),
            c => part.push(c),
        }
    }
    parts.iter().chain([&part]).map(|part| json!({"type": "section", "text": plain(part)})).collect()
}
