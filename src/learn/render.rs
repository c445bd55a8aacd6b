//! A draft as a config file. Text gets into it only through [`comment`] and [`quoted`].

use std::collections::HashSet;

use anyhow::{Context, Result};

use super::draft::{Covered, Draft, Group, Purpose};
use crate::base::text::{count, shorten, visible};
use crate::config::environment::Environment;
use crate::config::source::Source;
use crate::config::values::Verdict;
use crate::config::{Config, DEFAULT_PROFILE, Options};
use crate::proxy::explain::explain;

const LINE: usize = 110;
const MAX_COMMENT: usize = 200;
/// Each is judged against every rule, here and by `check`.
const MAX_TESTS: usize = 100;

pub fn policy(run: &str, draft: &Draft, env: &Environment) -> Result<String> {
    let mut parts = vec![preamble(run, draft), settings(draft)];
    let mut names = HashSet::new();
    for (group, covered) in &draft.rules {
        let usual = name_for(group);
        let others = (2..).map(|number| format!("{usual}-{number}"));
        let name = [usual.clone()].into_iter().chain(others).find(|name| names.insert(name.clone()));
        parts.push(rule(&name.unwrap_or_default(), group, covered));
    }
    if draft.has_model_tools {
        parts.push(
            comment("Without this, a model's call of any tool that the run did not show would be allowed.")
                + "[[rule]]\nname = \"other-model-tools\"\naction = \"ask\"\ntool = \"*\"\n"
                + "when = 'tool.source == \"model\"'\n",
        );
    }
    let source = Source { name: "the learned policy".into(), text: parts.join("\n"), ..Source::default() };
    let config = Config::parse(&source, &Options { env: env.clone(), ..Options::default() })
        .context("no valid policy could be learned")?;
    parts.extend(tests(draft, &config));
    Ok(parts.join("\n"))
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

fn preamble(run: &str, draft: &Draft) -> String {
    let mut text = comment(&format!("Learned from {} of {run}.", count(draft.calls, "call")));
    text +=
        &comment("Read it before you use it: it allows what the agent did, whether or not you wanted that.");
    for name in &draft.credentials {
        text += &comment(&format!(
            "The run used the credential {name:?}. Copy its [[credential]] from your config."
        ));
    }
    for (why, (calls, examples)) in &draft.left_out.0 {
        text += &(String::from("#\n") + &comment(&format!("Left out, {}: {why}", count(*calls, "call"))));
        text.extend(examples.iter().map(|example| comment(&format!("  {example}"))));
    }
    text
}

fn settings(draft: &Draft) -> String {
    let decided = draft.by_presets.iter().map(|((rule, verdict), calls)| {
        comment(&format!("Saw {} under {rule} ({}).", count(*calls, "call"), verdict.as_str()))
    });
    let presets = Vec::from_iter(draft.presets.iter().map(|name| quoted(name))).join(", ");
    format!("[policy]\ndefault = \"deny\"\n{}presets = [{presets}]\n", String::from_iter(decided))
}

fn name_for(Group { is_tool, purpose, subject, method }: &Group) -> String {
    match (purpose, method) {
        _ if *is_tool => format!("{}-{subject}-tools", purpose.verdict().as_str()),
        (Purpose::Unread, _) => format!("unread-{subject}"),
        (_, Some(method)) => format!("{}-{subject}", method.to_lowercase()),
        (_, None) => format!("read-{subject}"),
    }
}

fn rule(name: &str, group: &Group, covered: &Covered) -> String {
    let earlier = Vec::from_iter(covered.restricted_by.iter().map(|rule| format!("{rule:?}"))).join(", ");
    let saw = |noun| count(covered.calls, noun);
    let mut text = comment(&match group.purpose {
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
        Purpose::Model => {
            format!("Saw {}. Keep any [[meter]] that your config has for this host.", saw("model call"))
        }
        Purpose::Mcp => {
            format!("Saw {} to an MCP server, whose tool calls have rules of their own.", saw("request"))
        }
        Purpose::Read => format!("Saw {}.", saw("read")),
        Purpose::HarmlessTool => {
            format!("Saw {} of tools that are named as reads, or that a preset allows.", saw("call"))
        }
    });
    text += &format!(
        "[[rule]]\nname = {}\naction = {}\n",
        quoted(name),
        quoted(group.purpose.verdict().as_str())
    );
    if group.is_tool {
        let condition = format!("tool.source == {:?}", group.subject);
        return text + &key("tool", &covered.patterns) + &key("when", [&condition]);
    }
    text += &key("host", [&group.subject]);
    text += &match group.purpose {
        Purpose::Unread => "intercept = false\n".to_owned(),
        _ => key("method", &covered.methods) + &key("path", &covered.patterns),
    };
    text + if covered.is_internal { "internal = true\n" } else { "" }
}

/// A case for each rule, and one for a new host. Those that another rule overrides are dropped.
fn tests(draft: &Draft, config: &Config) -> Vec<String> {
    let case = |request: &str, tool: String, expect: Verdict| {
        format!("request = {}\n{tool}expect = {}\n", quoted(request), quoted(expect.as_str()))
    };
    let of_rules = draft.rules.iter().filter_map(|(group, covered)| {
        let (request, tool) = covered.example.as_ref()?;
        let tool = tool.iter().map(|name| key("tool", [name]) + &key("source", [&group.subject]));
        Some(case(request, tool.collect(), group.purpose.verdict()))
    });
    let passes = |text: &String| {
        let (Ok(test), Ok(profile)) = (toml::from_str(text), config.profile(DEFAULT_PROFILE)) else {
            return false;
        };
        explain(config, profile, &test, "").is_ok_and(|got| got.verdict == test.expect)
    };
    let new_host = case("GET https://unseen.example/", String::new(), Verdict::Deny);
    of_rules
        .take(MAX_TESTS)
        .chain([new_host])
        .filter(passes)
        .map(|text| format!("[[test]]\n{text}"))
        .collect()
}
