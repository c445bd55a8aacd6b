//! An approval in Block Kit. Whatever an agent could have written goes only into `plain_text`.

use serde_json::{Value, json};

use crate::approval::delivery::DeliveryState;
use crate::approval::present::Presentation;
use crate::approval::{Answer, Approval, Scope, State, card, decide, quorum};
use crate::base::clock::roughly;
use crate::base::redact;
use crate::base::text::{count, shorten, visible};
use crate::notify::view::View;

pub const APPROVE: &str = "approve";
pub const APPROVE_FOR_RUN: &str = "approve_for_run";
pub const APPROVE_ALWAYS: &str = "approve_always";
pub const DENY: &str = "deny";
pub const REASON: &str = "reason";

// Sizes are in characters of JSON, with all that is not ASCII escaped.
/// Slack takes 3,000 characters in a section.
const SECTION: usize = 2900;
/// Slack refuses blocks of about 13,000 in all with `msg_blocks_too_long`.
const MESSAGE: usize = 12_000;
/// For the title, the buttons, the footer with its link, our own notices, and the JSON around every block.
const FRAME: usize = 2500;
/// For the heading with the notes, and again for what stands beside the buttons.
const ASIDE: usize = 2500;
const TOO_LONG: &str = "The request is too long for Slack. Read and approve it in the console.";
const MASKED: &str = "What may be a secret is shown as ***. Read and approve the request in the console.";

pub fn about(view: &View, link: &str) -> Value {
    let approval: &Approval = &view.approval;
    let Approval { id, run, question, .. } = approval;
    let (title, Presentation { heading, parts }) = (title(approval), Presentation::of(approval));
    let lead: Vec<_> = [&heading].into_iter().chain(&question.notes).map(|line| visible(line)).collect();
    let (lead, standing) = (Sections::of(&lead.join("\n"), ASIDE), Sections::of(&standing(approval), ASIDE));
    // Each line of the agent's stands behind a bar, so that it cannot be mistaken for Tollgate's own text.
    let request = card::parts_text(&parts, "| ");
    let request = Sections::of(request.trim_end_matches('\n'), MESSAGE - FRAME - lead.size - standing.size);
    let is_whole = lead.is_whole && request.is_whole && approval.request.is_some();
    let is_pending = approval.state == State::Pending;
    let warning = match (is_whole, view.hides_content) {
        (false, _) => Some(TOO_LONG),
        (true, true) => Some(MASKED),
        (true, false) => None,
    };

    let divider = || json!({"type": "divider"});
    let mut blocks = vec![json!({"type": "header", "text": plain(title)})];
    blocks.extend(lead.blocks.into_iter().chain([divider()]).chain(request.blocks).chain([divider()]));
    blocks.extend(warning.filter(|_| is_pending).map(section));
    blocks.extend(standing.blocks);
    if is_pending {
        blocks.extend(controls(approval, warning.is_none(), standing.is_whole));
    }
    let footer = format!("{id} of {run} · <{link}|Open in the console>");
    blocks
        .push(json!({"type": "context", "elements": [{"type": "mrkdwn", "text": footer, "verbatim": true}]}));
    // Slack reads `text` as markup, so it holds nothing of the agent's.
    json!({"text": format!("{title}: {id}"), "blocks": blocks})
}

pub fn announcement(title: &str, text: &str, link: &str) -> Value {
    let mut blocks = vec![json!({"type": "header", "text": plain(title)})];
    blocks.extend(Sections::of(&visible(text), ASIDE).blocks);
    let footer = json!({"type": "mrkdwn", "text": format!("<{link}|Open in the console>"), "verbatim": true});
    blocks.push(json!({"type": "context", "elements": [footer]}));
    json!({"text": title, "blocks": blocks})
}

/// A message that only `user` sees.
pub fn note(title: &str, text: &str, channel: &Value, user: &str) -> Value {
    let blocks = Sections::of(&visible(&shorten(&redact::text(text), 400)), ASIDE).blocks;
    json!({"channel": channel, "user": user, "text": title, "blocks": blocks})
}

fn title(approval: &Approval) -> &'static str {
    match (approval.state, approval.delivery.as_ref().map(|delivery| delivery.state)) {
        (State::Pending, _) if approval.votes.is_empty() => "A call needs approval",
        (State::Pending, _) => "A call needs another approval",
        (State::Approved, Some(DeliveryState::Sent)) => "Approved and sent",
        (State::Approved, Some(DeliveryState::NotSent)) => "Approved, but not sent",
        (State::Approved, Some(DeliveryState::Waiting)) => "Approved, not sent yet",
        (State::Approved, _) => "Approved",
        (State::Denied, _) => "Denied",
        (State::Expired, _) => "Expired",
        (State::Void, _) => "No longer needed",
    }
}

fn standing(approval: &Approval) -> String {
    let outcome = decide::outcome(approval);
    let mut lines = match approval.decision.as_ref().map(|decision| &decision.answer) {
        Some(Answer::Approve { scope: Scope::Once }) => vec![format!("It was {outcome}.")],
        Some(Answer::Approve { scope: Scope::Run }) => {
            vec![format!("It was {outcome}, for the rest of the run.")]
        }
        Some(Answer::Approve { scope: Scope::Always }) => {
            vec![format!("It was {outcome}, always in this project.")]
        }
        Some(Answer::Deny { reason: Some(reason) }) => {
            vec![format!("Nothing was sent. It was {outcome}: {reason}")]
        }
        Some(_) if approval.state == State::Void => vec![format!("This question is closed: {outcome}.")],
        Some(Answer::Deny { reason: None }) => vec![format!("Nothing was sent. It was {outcome}.")],
        None if approval.state != State::Pending => vec![format!("Nothing was sent: {outcome}.")],
        None => while_pending(approval),
    };
    lines.extend(approval.delivery.iter().map(|delivery| delivery.detail.clone()));
    lines.iter().map(|line| visible(line)).collect::<Vec<_>>().join("\n")
}

fn while_pending(approval: &Approval) -> Vec<String> {
    let Approval { question, votes, .. } = approval;
    let wait = roughly(approval.expires_at.since(approval.created_at));
    let mut lines = vec![format!("It expires {wait} after it was asked.")];
    if let Some(needed) = card::still_needed(approval).filter(|_| !votes.is_empty()) {
        lines.push(format!("{} said yes. {needed}", quorum::names(votes)));
    }
    if !question.covers.is_empty() {
        let always = if question.offers_always { ", or always in this project," } else { "" };
        lines.push(format!("Approving for the run{always} also allows:"));
        lines.extend(question.covers.iter().map(|what| format!("• {what}")));
    }
    lines
}

/// The buttons. There is one to approve only if the message shows all that it would approve.
fn controls(approval: &Approval, shows_request: bool, shows_covers: bool) -> [Value; 2] {
    let button = |action: &str, label: &str, style: Option<&str>| {
        let mut button =
            json!({"type": "button", "action_id": action, "text": plain(label), "value": approval.id});
        style.into_iter().for_each(|style| button["style"] = style.into());
        button
    };
    let offers_run = shows_request && shows_covers && !approval.question.covers.is_empty();
    let buttons = [
        shows_request.then(|| button(APPROVE, "Approve once", Some("primary"))),
        offers_run.then(|| button(APPROVE_FOR_RUN, "Approve for the run", None)),
        (offers_run && approval.question.offers_always).then(|| button(APPROVE_ALWAYS, "Always", None)),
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

fn section(text: &str) -> Value {
    json!({"type": "section", "text": plain(text)})
}

/// As much of a text as has room, and a note on what has not.
struct Sections {
    blocks: Vec<Value>,
    size: usize,
    is_whole: bool,
}

impl Sections {
    /// Escapes Slack's three control characters, and cuts between characters so that no escape is split.
    fn of(text: &str, room: usize) -> Self {
        let (mut parts, mut part, mut size, mut left_out) = (Vec::new(), String::new(), 0, 0);
        for (at, c) in text.char_indices() {
            let mut buffer = [0; 4];
            let (escaped, weight): (&str, _) = match c {
                '&' => ("&amp;", 5),
                '<' => ("&lt;", 4),
                '>' => ("&gt;", 4),
                '"' | '\\' | '/' | '\n' | '\t' => (c.encode_utf8(&mut buffer), 2),
                _ => (c.encode_utf8(&mut buffer), if c.is_ascii() { 1 } else { 6 * c.len_utf16() }),
            };
            if size + weight > room {
                left_out = text[at..].chars().count();
                break;
            }
            size += weight;
            if part.len() >= SECTION && c == '\n' {
                parts.push(std::mem::take(&mut part));
                continue;
            } else if part.len() >= SECTION {
                // The rest of a line gets a mark in place of its bar.
                let start = if part.ends_with('\n') { "" } else { ": " };
                parts.push(std::mem::replace(&mut part, start.into()));
            }
            part.push_str(escaped);
        }
        parts.push(part);
        if left_out > 0 {
            parts.push(format!("Not shown: {}.", count(left_out as u64, "more character")));
        }
        let blocks = parts.iter().filter(|part| !part.is_empty()).map(|part| section(part)).collect();
        Self { blocks, size, is_whole: left_out == 0 }
    }
}
