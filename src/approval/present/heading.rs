//! A few words on what a call does, such as "Edit src/auth.py".

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::json::{PATCH_START, PATH_KEYS};
use crate::base::json::items;
use crate::base::text::{count, shorten};
use crate::tool::call::{ToolCall, ToolSource};
use crate::tool::shell;

/// The characters of a command, a path or the arguments that a heading quotes.
const MAX_QUOTED: usize = 120;
/// The characters of a URL's path and query that a heading has.
const MAX_PATH: usize = 80;
/// How many characters a list shows from each place where a call differs from another.
const AROUND_DIFFERENCE: usize = 24;
/// How many calls on either side, in sorted order, a call is compared with.
const NEIGHBOURS: usize = 50;

/// `mask` hides secrets. It comes before any cut, which could leave half a secret unrecognisable.
pub fn of_tool(tool: &ToolCall, mask: &dyn Fn(&str) -> String) -> String {
    let brief = |text: &str| shorten(&mask(text), MAX_QUOTED).into_owned();
    let (name, server) = (brief(&tool.full_name()), brief(&tool.server));
    if let Some(action) = on_http(tool, &server, &brief) {
        return action;
    }
    let action = running(tool, mask).or_else(|| editing(tool, &brief));
    match (tool.source, action) {
        (ToolSource::Mcp, _) if name == "mcp.sampling" => {
            format!("Let {server} put its own prompt to the agent's model")
        }
        (ToolSource::Provider, _) => {
            format!("Let the model's provider run {name} ({server}){}", with_arguments(&tool.args, mask))
        }
        (ToolSource::Model, Some(action)) if name.contains(['.', ':']) || name.contains("__") => {
            format!("{action} with {name}")
        }
        (ToolSource::Model, Some(action)) => action,
        (ToolSource::Model, None) => {
            format!("Let the agent run its tool {name}{}", with_arguments(&tool.args, mask))
        }
        (_, Some(action)) => format!("{action} with {name} on {server}"),
        (_, None) => format!("Call the tool {name} on {server}{}", with_arguments(&tool.args, mask)),
    }
}

fn on_http(tool: &ToolCall, server: &str, brief: &dyn Fn(&str) -> String) -> Option<String> {
    let list = |key: &str| items(&tool.args[key]).filter_map(Value::as_str).collect::<Vec<_>>();
    let named = |all: &[&str]| first_of(all.iter().map(|name| brief(name)), all.len());
    let (refs, deleted, fields) = (list("refs"), list("deleted"), list("fields"));
    let repository =
        || format!("{} on {server}", brief(tool.args["repository"].as_str().unwrap_or_default()));
    Some(match (tool.source, tool.name.as_str()) {
        (ToolSource::Http, "git.push") if deleted == refs => {
            format!("Delete {} from {}", named(&refs), repository())
        }
        (ToolSource::Http, "git.push") if deleted.is_empty() => {
            format!("Push {} to {}", named(&refs), repository())
        }
        (ToolSource::Http, "git.push") => {
            let pushed: Vec<_> = {
                let deleted: BTreeSet<_> = deleted.iter().collect();
                refs.iter().filter(|name| !deleted.contains(name)).copied().collect()
            };
            format!("Delete {} while pushing {} to {}", named(&deleted), named(&pushed), repository())
        }
        (ToolSource::Http, "graphql.mutation") if fields.is_empty() => {
            format!("Send {server} a GraphQL request that cannot be read")
        }
        (ToolSource::Http, "graphql.mutation") => {
            format!("Run the GraphQL mutation {} on {server}", named(&fields))
        }
        _ => return None,
    })
}

/// "a, b, c and 7 more", of `total`.
fn first_of(names: impl Iterator<Item = String>, total: usize) -> String {
    const SHOWN: usize = 3;
    let more = if total > SHOWN { format!(" and {} more", total - SHOWN) } else { String::new() };
    names.take(SHOWN).collect::<Vec<_>>().join(", ") + &more
}

fn running(tool: &ToolCall, mask: &dyn Fn(&str) -> String) -> Option<String> {
    let script = shell::script_of(tool)?.text;
    let lines = script.trim().lines().count() as u64;
    let masked = mask(script.trim());
    let first = shorten(masked.lines().next()?, MAX_QUOTED);
    let more = if lines > 1 { format!(" and {}", count(lines - 1, "more line")) } else { String::new() };
    Some(format!("Run `{first}`{more}"))
}

/// Whether a tool of this name changes files.
pub fn is_editor(name: &str) -> bool {
    let editors = "edit multiedit notebookedit editfile replace write writefile applypatch patch";
    editors.split(' ').any(|editor| editor == plain_name(name))
}

fn plain_name(name: &str) -> String {
    name.rsplit("__").next().unwrap_or(name).replace('_', "").to_ascii_lowercase()
}

pub fn editing(tool: &ToolCall, brief: &dyn Fn(&str) -> String) -> Option<String> {
    let args = tool.args.as_object()?;
    // A path with spaces could read as more of the heading.
    let file = |path: &str| match brief(path) {
        path if path.is_empty() || path.contains(char::is_whitespace) => super::quoted(&path),
        path => path,
    };
    let paths: Vec<_> = PATH_KEYS.iter().filter_map(|key| args.get(*key)?.as_str()).collect();
    let name = plain_name(&tool.name);
    let verb = match (name.as_str(), args.get("type").and_then(Value::as_str)) {
        ("edit" | "multiedit" | "notebookedit" | "editfile" | "replace", _) => "Edit",
        ("write" | "writefile", _) => "Write",
        ("applypatch", Some("create_file")) => "Add",
        ("applypatch", Some("update_file")) => "Edit",
        ("applypatch", Some("delete_file")) => "Delete",
        ("applypatch" | "patch", _) => {
            let patches =
                args.values().filter_map(Value::as_str).filter(|text| text.starts_with(PATCH_START));
            let changes: Vec<_> = patches.flat_map(str::lines).filter_map(change_in_patch).collect();
            let described = changes.iter().map(|(verb, path)| format!("{verb} {}", file(path)));
            let mut heading = first_of(described, changes.len());
            heading.get_mut(..1)?.make_ascii_uppercase();
            return Some(heading);
        }
        _ => return None,
    };
    // With two paths, nothing says which of them the tool reads.
    if let [path] = paths[..] { Some(format!("{verb} {}", file(path))) } else { None }
}

fn change_in_patch(line: &str) -> Option<(&'static str, &str)> {
    let (kind, path) = line.trim().strip_prefix("*** ")?.split_once(": ")?;
    let verbs =
        [("Add File", "add"), ("Update File", "edit"), ("Delete File", "delete"), ("Move to", "move it to")];
    verbs.into_iter().find(|(known, _)| *known == kind).map(|(_, verb)| (verb, path))
}

/// The arguments that are short enough to be read as JSON, and how many others there are.
pub fn with_arguments(args: &Value, mask: &dyn Fn(&str) -> String) -> String {
    let Some(all) = args.as_object() else {
        return format!(" with {}", shorten(&mask(&args.to_string()), MAX_QUOTED));
    };
    // A call that a model wrote as text has that text as its one argument.
    if all.len() == 1
        && let Some(text) = all.values().find_map(Value::as_str).map(str::trim)
        && text.starts_with('{')
    {
        return format!(" with {}", shorten(&mask(text).replace('\n', " "), MAX_QUOTED));
    }
    let (mut short, mut room) = (Map::new(), MAX_QUOTED);
    for (name, value) in all {
        let json = value.to_string();
        if let Some(left) = room.checked_sub(name.len() + json.len()).filter(|_| !json.contains('\\')) {
            room = left.saturating_sub(r#""":,"#.len());
            short.insert(name.clone(), value.clone());
        }
    }
    match (short.is_empty(), (all.len() - short.len()) as u64) {
        (true, 0) => String::new(),
        (true, others) => format!(" with {}", count(others, "argument")),
        (false, 0) => format!(" with {}", mask(&Value::from(short).to_string())),
        (false, others) => {
            format!(" with {} and {}", mask(&Value::from(short).to_string()), count(others, "more argument"))
        }
    }
}

/// At most `limit` characters of its start and its end, since URLs tend to differ at the end.
pub fn without_middle(text: &str, limit: usize) -> String {
    let length = text.chars().count();
    if length <= limit {
        return text.to_owned();
    }
    let end = text.chars().skip(length - limit / 2);
    text.chars().take(limit / 2).chain(['…']).chain(end).collect()
}

/// A summary up to the end of its URL's host, that URL's path and query, and what follows.
fn around_path(summary: &str) -> Option<(&str, &str, &str)> {
    let host = summary.find("://")? + "://".len();
    let (start, rest) = summary.split_at(host + summary[host..].find(['/', ' '])?);
    let (path, end) = rest.split_at(rest.find(' ').unwrap_or(rest.len()));
    Some((start, path, end))
}

/// A summary on one line, with a long URL cut in its path. The host is never cut.
pub fn short(summary: &str) -> String {
    // A run of spaces could push the rest to a new row of a terminal, where it would look like Tollgate's own.
    let summary = summary.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    match around_path(&summary) {
        Some((start, path, end)) if path.len() > MAX_PATH => {
            let (path, query) = path.split_at(path.find('?').unwrap_or(path.len()));
            // The last segments name the thing that is acted on.
            let tail = path.match_indices('/').map(|(at, _)| at).find(|at| path.len() - at <= MAX_PATH);
            let path = match tail {
                Some(at @ 1..) => format!("/…{}", &path[at..]),
                _ => without_middle(path, MAX_PATH),
            };
            [start, &path, &shorten(query, AROUND_DIFFERENCE), end].concat()
        }
        _ => summary,
    }
}

/// As [`short`], and without the arguments in JSON, for a card that lays them out.
pub fn above_parts(summary: &str) -> String {
    let is_about_tool = ["Call the tool ", "Let the "].iter().any(|start| summary.starts_with(start));
    match summary.split_once(" with {").filter(|_| is_about_tool) {
        Some((action, rest)) => {
            let credential = rest.rfind(", using the credential \"").map_or("", |at| &rest[at..]);
            short(&[action, credential].concat())
        }
        None => short(summary),
    }
}

/// As [`short`] for each of a list, but a long URL keeps the places where it differs from the others.
pub fn told_apart(summaries: &[&str]) -> Vec<String> {
    let mut sorted = summaries.to_vec();
    sorted.sort_unstable();
    let one = |summary: &&str| {
        let (start, path, end) = around_path(summary).filter(|(_, path, _)| path.len() > MAX_PATH)?;
        let place = sorted.binary_search(summary).ok()?;
        let near = sorted.iter().skip(place.saturating_sub(NEIGHBOURS)).take(2 * NEIGHBOURS + 1);
        let shared = |other: &&str| {
            let other = around_path(other).filter(|(host, other, _)| *host == start && *other != path)?.1;
            Some(path.chars().zip(other.chars()).take_while(|(own, other)| own == other).count())
        };
        let differences: BTreeSet<usize> = near.filter_map(shared).collect();
        let last: Vec<_> = differences.into_iter().rev().take(3).collect();
        let length = path.chars().count();
        let is_kept = |at: usize| {
            at + AROUND_DIFFERENCE >= length
                || last
                    .iter()
                    .any(|&place| (place.saturating_sub(8)..place + AROUND_DIFFERENCE).contains(&at))
        };
        let mut kept = String::new();
        for (at, c) in path.chars().enumerate() {
            match at == 0 || is_kept(at) {
                true => kept.push(c),
                false if kept.ends_with('…') => {}
                false => kept.push('…'),
            }
        }
        (!last.is_empty()).then(|| short(start) + &kept + end)
    };
    summaries.iter().map(|summary| one(summary).unwrap_or_else(|| short(summary))).collect()
}
