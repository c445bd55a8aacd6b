//! An approval as plain text, for a terminal.

use super::{Approval, HeldRequest, State, decide};
use crate::base::clock::roughly;
use crate::base::text::{visible, visible_lines};

/// Every line of the request stands behind a bar, so that it cannot pass for one of Tollgate's own.
pub fn text(approval: &Approval) -> String {
    let mut lines = vec![approval.question.summary.clone()];
    lines.extend(approval.question.notes.iter().cloned());
    let left = roughly(approval.expires_at.remaining());
    let state = match approval.state {
        State::Pending if approval.votes.is_empty() => format!("expires in {left}"),
        State::Pending => format!("{}; expires in {left}", decide::outcome(approval)),
        _ => decide::outcome(approval),
    };
    lines.push(format!("{} of {}; {state}", approval.id, approval.run));
    let mut text: String = lines.iter().map(|line| format!("{}\n", visible(line))).collect();
    match &approval.request {
        Some(request) => text.extend(request_text(request).split('\n').map(|line| format!("  | {line}\n"))),
        None => text += "The request is no longer kept.\n",
    }
    text
}

/// What a wider approval would cover, where one is on offer.
pub fn covered(approval: &Approval) -> Option<String> {
    let covers = &approval.question.covers;
    (!covers.is_empty()).then(|| visible(&covers.join(" and ")).into_owned())
}

pub fn request_text(request: &HeldRequest) -> String {
    let mut text = visible(&format!("{} {}", request.method, request.url)).into_owned();
    text.extend(request.headers.iter().map(|(name, value)| format!("\n{name}: {}", visible(value))));
    if !request.body.is_empty() {
        text += if request.body_is_base64 { "\n\n(binary, shown in base64)\n" } else { "\n\n" };
        text += &visible_lines(&formatted(&request.body));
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
