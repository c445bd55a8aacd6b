//! An approval as plain text, for a terminal.

use super::present::{Content, Part, Presentation};
use super::quorum::{self, Quorum};
use super::{Approval, HeldRequest, State, decide};
use crate::base::clock::roughly;
use crate::base::text::{visible, visible_lines};

/// Every line of the request stands behind a bar, so that it cannot pass for one of Tollgate's own.
pub fn text(approval: &Approval) -> String {
    let Presentation { heading, parts } = Presentation::of(approval);
    let mut lines = vec![heading];
    lines.extend(approval.question.notes.iter().cloned());
    let left = roughly(approval.expires_at.remaining());
    let state = match approval.state {
        State::Pending if approval.votes.is_empty() => format!("expires in {left}"),
        State::Pending => format!("{}; expires in {left}", decide::outcome(approval)),
        _ => decide::outcome(approval),
    };
    lines.push(format!("{} of {}; {state}", approval.id, approval.run));
    lines.extend(still_needed(approval).filter(|_| !approval.votes.is_empty()));
    lines.extend(approval.delivery.iter().map(|delivery| delivery.detail.clone()));
    let text: String = lines.iter().map(|line| format!("{}\n", visible(line))).collect();
    match approval.request {
        Some(_) => text + &parts_text(&parts, "  | "),
        None => text + "The request is no longer kept.\n",
    }
}

/// Each part under its title, with `bar` before every line of the agent's.
pub fn parts_text(parts: &[Part], bar: &str) -> String {
    let mut shown = String::new();
    for Part { title, name, content } in parts {
        shown.extend([title, "\n"]);
        let mut add = |start: &str, line: &str| shown.extend([bar, start, &visible_lines(line), "\n"]);
        if !name.is_empty() {
            add("", &format!("{}:", visible(name)));
        }
        match content {
            Content::Fields { fields } => {
                fields.iter().for_each(|(name, value)| add("", &visible(&format!("{name}: {value}"))));
            }
            Content::Text { text } => {
                text.split('\n').for_each(|line| add(if name.is_empty() { "" } else { "  " }, line));
            }
            Content::Script { text } => {
                let lines = text.strip_suffix('\n').unwrap_or(text).split('\n');
                (1..).zip(lines).for_each(|(number, line): (usize, _)| add(&format!("{number:>3}  "), line));
            }
            Content::Diff { text } => {
                for (sign, line) in text.split('\n').filter_map(|line| line.split_at_checked(1)) {
                    add(&if sign == "@" { String::new() } else { format!("{sign} ") }, line);
                }
            }
        }
    }
    shown
}

/// Whose yes a pending approval lacks, under rules that restrict who approves.
pub fn still_needed(approval: &Approval) -> Option<String> {
    let Approval { question, votes, .. } = approval;
    let lacking = question.concerns.iter().enumerate().filter_map(|(place, concern)| {
        let quorum = concern.quorum.clone()?;
        let given = votes.iter().filter(|vote| vote.counts_for.contains(&place)).count();
        let min_approvers =
            quorum.min_approvers.checked_sub(given.try_into().ok()?).filter(|left| *left > 0)?;
        Some(Quorum { min_approvers, ..quorum }.describe())
    });
    let mut lacking: Vec<_> = lacking.collect();
    lacking.dedup();
    let besides = if votes.is_empty() { String::new() } else { format!(" besides {}", quorum::names(votes)) };
    (approval.state == State::Pending && !lacking.is_empty())
        .then(|| format!("It needs the yes of {}{besides}.", lacking.join(", and of ")))
}

/// What a wider approval would cover, where one is on offer.
pub fn covered(approval: &Approval) -> Option<String> {
    let covers = &approval.question.covers;
    (!covers.is_empty()).then(|| visible(&covers.join(" and ")).into_owned())
}

/// The request as it is stored, with only its unseen characters spelled out.
pub fn request_text(request: &HeldRequest) -> String {
    let mut text = visible(&format!("{} {}", request.method, request.url)).into_owned();
    text.extend(request.headers.iter().map(|(name, value)| format!("\n{name}: {}", visible(value))));
    if !request.body.is_empty() {
        text += if request.body_is_base64 { "\n\n(binary, shown in base64)\n" } else { "\n\n" };
        text += &visible_lines(&request.body);
    }
    text
}

/// Indents JSON by changing only the space between its tokens. Parsing it would drop repeated keys and round numbers.
pub fn formatted(body: &str) -> String {
    if !body.trim_start().starts_with(['{', '['])
        || serde_json::from_str::<serde::de::IgnoredAny>(body).is_err()
    {
        return body.to_owned();
    }
    const DEEPEST_INDENT: usize = 20;
    let (mut text, mut depth, mut in_string, mut escaped) = (String::new(), 0usize, false, false);
    let mut previous = ' ';
    for c in body.chars() {
        if in_string {
            (in_string, escaped) = (escaped || c != '"', !escaped && c == '\\');
        } else if c.is_whitespace() {
            continue;
        } else {
            let (opened, closes) = (matches!(previous, '{' | '['), matches!(c, '}' | ']'));
            depth = (depth + usize::from(opened)).saturating_sub(usize::from(closes));
            if opened != closes || previous == ',' {
                text.extend(["\n", &"  ".repeat(depth.min(DEEPEST_INDENT))]);
            } else if previous == ':' {
                text.push(' ');
            }
            (in_string, previous) = (c == '"', c);
        }
        text.push(c);
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn formatting_keeps_every_token() {
        let shown = super::formatted(r#"{"a":1.10,"a":[{},"x\\\",{ "], "b" : []}"#);
        assert_eq!(
            shown,
            "{\n  \"a\": 1.10,\n  \"a\": [\n    {},\n    \"x\\\\\\\",{ \"\n  ],\n  \"b\": []\n}"
        );
    }
}
