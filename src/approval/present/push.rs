//! A git push, as what becomes of each ref.

use serde_json::Value;

use super::{MAX_FIELDS, Part, field_name};
use crate::approval::HeldRequest;
use crate::base::json::{canonical, items, parse_unambiguous};
use crate::tool::git::{self, Push, Update};

/// None unless the body is the arguments of a push, and these parts say all that it does.
pub fn parts(request: &HeldRequest) -> Option<Vec<Part>> {
    if !request.url.contains(git::SERVICE) {
        return None;
    }
    let args = parse_unambiguous(request.body.as_bytes()).ok()?;
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let update = |one: &Value| {
        Some(Update { old: text(&one["old"])?, new: text(&one["new"])?, name: text(&one["ref"])? })
    };
    let (mut push, repository) = (Push::default(), text(&args["repository"])?);
    push.updates = items(&args["updates"]).take(MAX_FIELDS).map(update).collect::<Option<_>>()?;
    push.options = items(&args["options"]).map(text).collect::<Option<_>>()?;
    if canonical(&push.tool_call(String::new(), &repository)?.args) != request.body {
        return None;
    }
    let refs = push.updates.iter().map(|one| (field_name(&one.name, "_-./"), effect(one)));
    let options = push.options.iter().map(|option| ("option".to_owned(), option.clone()));
    let fields = [("repository".to_owned(), repository)].into_iter().chain(refs).chain(options);
    Part::fields("Push (its commits are not read)", fields.collect()).map(|part| vec![part])
}

fn effect(update: &Update) -> String {
    let Update { old, new, .. } = update;
    match (update.creates(), update.deletes()) {
        (_, true) => format!("delete; it was at {old}"),
        (true, _) => format!("create at {new}"),
        _ => format!("move from {old} to {new}"),
    }
}
