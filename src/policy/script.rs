//! Matching a rule whose `when` reads a shell script. What is not plain in a script never loosens a verdict.

use super::Match;
use super::action::{Action, ToolCall};
use super::when::{Shell, evaluate_on_script};
use crate::base::text::shorten;
use crate::config::rule::Rule;
use crate::config::values::Verdict;
use crate::matcher::condition::Condition;
use crate::tool::shell::{self, Script, program_name};

/// `found` is how the rule matches apart from its `when`.
pub(super) fn matches(
    rule: &Rule,
    condition: &Condition,
    action: &Action<'_>,
    path: &str,
    found: Match,
) -> Match {
    let Some(script) = action.tool.and_then(|tool| script_for(rule, tool)) else {
        return without_script(rule, condition, action, path);
    };
    let holds_for = |commands: Option<&[Vec<String>]>| {
        let shell = Shell { commands, is_plain: script.is_plain, is_read_only: script.is_read_only };
        evaluate_on_script(condition, action, path, &shell)
    };
    let holds = match holds_for(Some(&script.commands)) {
        Ok(holds) => holds,
        Err(why) => {
            return Match::Uncertain(format!("its `when` could not be evaluated: {}", shorten(&why, 200)));
        }
    };
    let restricts = rule.action != Verdict::Allow || !rule.marks.is_empty();
    let doubt = match holds {
        true if script.is_plain => return found,
        true if rule.action == Verdict::Allow => "the script is not plain",
        true => return Match::Tightens,
        false if !restricts || !condition.reads("shell.commands") => return Match::No("when"),
        false if hides_what_it_reads(&script, condition) && holds_for(None) != Ok(false) => {
            "what the script would run cannot be told from its text"
        }
        false if holds_for(Some(&widened(&script, condition))) == Ok(false) => return Match::No("when"),
        false if script.is_plain => "the script names a program by its path",
        false => "the script is not plain",
    };
    Match::Uncertain(doubt.into())
}

/// For a tool that is no shell, the rule matches only if it restricts, and the rest of its condition says so.
fn without_script(rule: &Rule, condition: &Condition, action: &Action<'_>, path: &str) -> Match {
    let holds = |is_so: bool| {
        let shell = Shell { commands: Some(&[]), is_plain: is_so, is_read_only: is_so };
        evaluate_on_script(condition, action, path, &shell)
    };
    match (holds(true), holds(false)) {
        _ if rule.action == Verdict::Allow => Match::No("when"),
        (Ok(false), _) | (_, Ok(false)) => Match::No("when"),
        (Ok(true), Ok(true)) => Match::Tightens,
        (Err(why), _) | (_, Err(why)) => {
            Match::Uncertain(format!("its `when` could not be evaluated: {}", shorten(&why, 200)))
        }
    }
}

/// None if the tool is no shell: its name does not say so, and the rule reaches it only through a wildcard.
fn script_for(rule: &Rule, tool: &ToolCall) -> Option<Script> {
    let mut names = rule.tool.iter().flat_map(|names| names.iter());
    let is_shell = shell::is_shell(&tool.name)
        || names.any(|name| name.text() != "*" && name.nearly_matches(&tool.name));
    let unreadable = || Script { is_opaque: true, ..Script::default() };
    // PowerShell's scripts only look like those of a POSIX shell.
    let is_posix = !tool.name.to_ascii_lowercase().contains("powershell");
    is_shell.then(|| shell::script_in(&tool.args).filter(|_| is_posix).unwrap_or_else(unreadable))
}

/// As `git $ACTION` does from a rule about `git push`. The value of an option is taken to be only that.
fn hides_what_it_reads(script: &Script, condition: &Condition) -> bool {
    let is_computed = |pair: &[String]| matches!(pair, [before, word] if word.contains(['$', '`']) && !before.starts_with('-'));
    let hides = |words: &Vec<String>| {
        words.first().is_some_and(|name| condition.mentions(program_name(name)))
            && words.windows(2).any(is_computed)
    };
    script.is_opaque || (!script.is_plain && script.commands.iter().any(hides))
}

/// The commands with `rm` for `/bin/rm`. What is not plain counts as one more, which no list of allowed commands has.
fn widened(script: &Script, condition: &Condition) -> Vec<Vec<String>> {
    let mut commands = script.commands.clone();
    for name in
        commands.iter_mut().filter_map(|words| words.first_mut()).filter(|name| !condition.mentions(name))
    {
        *name = program_name(name).to_owned();
    }
    commands.extend((!script.is_plain).then(|| vec!["?".to_owned(); 2]));
    commands
}
