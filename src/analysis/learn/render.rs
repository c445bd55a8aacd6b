//! A draft as additions to a config file. Text gets into them only through [`comment`] and [`quoted`].

use std::collections::HashSet;

use anyhow::{Context, Result};

use super::config_file::{ConfigFile, Entry};
use super::draft::{Covered, Draft, Group, MODEL_TOOLS, Purpose};
use crate::base::text::{count, shorten, visible};
use crate::config::Config;
use crate::config::file::Test;
use crate::config::values::Verdict;
use crate::control::explain::explain;

const LINE: usize = 110;
const MAX_COMMENT: usize = 200;
/// Each is judged against every rule, here and by `check`.
const MAX_TESTS: usize = 100;

/// A rule that would make one of the user's tests fail is taken out of the draft.
pub fn policy(run: &str, draft: &mut Draft, file: &ConfigFile) -> Result<String> {
    loop {
        let (names, rules): (Vec<_>, Vec<_>) = named_rules(draft, file).into_iter().unzip();
        let notes = notes_on(run, draft);
        let config =
            file.parse(file.with(&notes, &rules, &[])?).context("no valid policy could be learned")?;
        let Some((test, got)) = file.broken_test(&config) else {
            return file.with(&notes, &rules, &tests(draft, file, &config));
        };
        let matched = got.iter().flat_map(|got| &got.trace).filter(|step| step.matched != Some(false));
        let index = matched
            .filter_map(|step| step.rule.as_ref())
            .find_map(|rule| names.iter().position(|name| name == rule));
        let index =
            index.with_context(|| format!("what was learned fails your test of {:?}", test.request))?;
        let why = format!("their rule would fail your test of {:?}", test.request);
        match draft.rules.keys().nth(index).cloned().and_then(|group| draft.rules.remove_entry(&group)) {
            Some((group, covered)) => draft.left_out.add(&why, name_for(&group), covered.calls),
            None => draft.asks_other_tools = false,
        }
    }
}

/// Each with its name, in the order of the draft.
fn named_rules(draft: &Draft, file: &ConfigFile) -> Vec<(String, Entry)> {
    let mut taken: HashSet<_> = file.profile.rules.iter().map(|rule| rule.name.clone()).collect();
    let mut named = |usual: String, Entry { comment, keys }: Entry| {
        let others = (2..).map(|number| format!("{usual}-{number}"));
        let name = [usual.clone()]
            .into_iter()
            .chain(others)
            .find(|name| taken.insert(name.clone()))
            .unwrap_or_default();
        let keys = key("name", [&name]) + &keys;
        (name, Entry { comment, keys })
    };
    let mut rules: Vec<_> =
        draft.rules.iter().map(|(group, covered)| named(name_for(group), rule(group, covered))).collect();
    if draft.asks_other_tools {
        let comment =
            comment("Without this, a model's call of any tool that the run did not show would be allowed.");
        let keys = format!("action = \"ask\"\ntool = \"*\"\nwhen = '{MODEL_TOOLS}'\n");
        rules.push(named("other-model-tools".into(), Entry { comment, keys }));
    }
    rules
}

fn comment(text: &str) -> String {
    format!("# {}\n", visible(&shorten(text, MAX_COMMENT)))
}

fn quoted(text: &str) -> String {
    toml::Value::from(text).to_string()
}

/// One value stands alone, and many stand one to a line.
fn key<'a>(name: &str, values: impl IntoIterator<Item = &'a String>) -> String {
    let values: Vec<_> = values.into_iter().map(|value| quoted(value)).collect();
    match (values.as_slice(), format!("{name} = [{}]\n", values.join(", "))) {
        ([one], _) => format!("{name} = {one}\n"),
        (_, line) if line.len() <= LINE => line,
        _ => format!("{name} = [\n  {},\n]\n", values.join(",\n  ")),
    }
}

fn notes_on(run: &str, draft: &Draft) -> String {
    let mut text = comment(&format!("Learned from {} of {run}.", count(draft.calls, "call")));
    text +=
        &comment("Read it before you use it: it allows what the agent did, whether or not you wanted that.");
    for ((rule, verdict), calls) in &draft.by_config {
        text += &comment(&format!("Saw {} under {rule} ({}).", count(*calls, "call"), verdict.as_str()));
    }
    for name in &draft.missing_credentials {
        text += &comment(&format!("The run used the credential {name:?}, which this config lacks."));
    }
    for name in &draft.missing_rules {
        text += &comment(&format!("The run met the rule {name:?}, which this config lacks."));
    }
    for (why, (calls, examples)) in &draft.left_out.0 {
        text += &(String::from("#\n") + &comment(&format!("Left out, {}: {why}", count(*calls, "call"))));
        text.extend(examples.iter().map(|example| comment(&format!("  {example}"))));
    }
    text
}

fn name_for(Group { is_tool, purpose, subject, method, is_tcp }: &Group) -> String {
    match (purpose, method) {
        (Purpose::SendingTool, _) => "tools-that-send-requests".into(),
        _ if *is_tool => format!("{}-{subject}-tools", purpose.verdict().as_str()),
        _ if *is_tcp => format!("tcp-{subject}"),
        (Purpose::Unread, _) => format!("unread-{subject}"),
        (_, Some(method)) => format!("{}-{subject}", method.to_lowercase()),
        (_, None) => format!("read-{subject}"),
    }
}

fn rule(group: &Group, covered: &Covered) -> Entry {
    let earlier = Vec::from_iter(covered.restricted_by.iter().map(|rule| format!("{rule:?}"))).join(", ");
    let saw = |noun| count(covered.calls, noun);
    let comment = comment(&match group.purpose {
        Purpose::WasDenied => {
            format!("Saw {}, denied by {earlier}, which may cover more than this.", saw("call"))
        }
        Purpose::WasHeld => {
            format!("Saw {}, restricted by {earlier}, which may cover more than this.", saw("call"))
        }
        Purpose::Write => {
            format!("Saw {}. Change \"ask\" to \"allow\" if no person need agree.", saw("write"))
        }
        Purpose::UnknownTool => {
            format!("Saw {} with unknown effects. Allow the tools that you trust.", saw("call"))
        }
        Purpose::Unread => format!("Saw {}, passed through unread.", saw("connection")),
        Purpose::Model => format!("Saw {}.", saw("model call")),
        Purpose::Mcp => {
            format!("Saw {} to an MCP server, whose tool calls have rules of their own.", saw("request"))
        }
        Purpose::Read => format!("Saw {}.", saw("read")),
        Purpose::SendingTool => {
            format!(
                "Saw {}, each followed by a request that asks. Use \"ask\" for a tool that does more.",
                saw("call")
            )
        }
        Purpose::HarmlessTool => {
            format!("Saw {} of tools that are named as reads, or that a preset allows.", saw("call"))
        }
    });
    let mut keys = format!("action = {}\n", quoted(group.purpose.verdict().as_str()));
    if group.is_tool {
        keys += &(key("tool", &covered.patterns)
            + &key("when", [&format!("tool.source == {:?}", group.subject)]));
        return Entry { comment, keys };
    }
    keys += &key("host", [&group.subject]);
    keys += &match group.purpose {
        _ if group.is_tcp => "protocol = \"tcp\"\n".to_owned(),
        Purpose::Unread => "intercept = false\n".to_owned(),
        _ => key("method", &covered.methods) + &key("path", &covered.patterns),
    };
    keys += if covered.is_internal { "internal = true\n" } else { "" };
    Entry { comment, keys }
}

/// A case for each rule, and one for a new host. Those that another rule overrides, or that the user has, are dropped.
fn tests(draft: &Draft, file: &ConfigFile, config: &Config) -> Vec<Entry> {
    let case = |request: &str, tool: String, expect: Verdict| {
        format!("request = {}\n{tool}expect = {}\n", quoted(request), quoted(expect.as_str()))
    };
    let of_rules = draft.rules.iter().filter_map(|(group, covered)| {
        let (request, tool) = covered.example.as_ref()?;
        let tool = tool.iter().map(|call| {
            let toolset: String = call.toolset.iter().map(|name| key("toolset", [name])).collect();
            key("tool", [&call.name]) + &toolset + &key("source", [&group.subject])
        });
        Some(case(request, tool.collect(), group.purpose.verdict()))
    });
    let is_wanted = |text: &String| {
        let (Ok(test), Ok(profile)) = (toml::from_str::<Test>(text), config.profile(&file.profile.name))
        else {
            return false;
        };
        !profile.tests.iter().any(|own| own.request == test.request && own.tool == test.tool)
            && explain(config, profile, &test, "").is_ok_and(|got| got.verdict == test.expect)
    };
    let new_host = case("GET https://unseen.example/", String::new(), file.profile.default);
    let cases = of_rules.take(MAX_TESTS).chain([new_host]).filter(is_wanted);
    cases.map(|keys| Entry { comment: String::new(), keys }).collect()
}
