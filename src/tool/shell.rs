//! The shell script in a tool call: where agents put it, and which commands it runs.

mod parse;
mod read_only;

use serde_json::{Map, Value};

use super::call::ToolCall;

/// The arguments that hold the script.
const SCRIPT_KEYS: [&str; 3] = ["command", "cmd", "commands"];
const DIRECTORY_KEYS: [&str; 5] = ["cwd", "workdir", "working_directory", "directory", "dir_path"];
/// The arguments that do not change what a script runs. Any other might, as `env` does.
const HARMLESS_KEYS: &str = "type description justification timeout timeout_ms timeout_seconds yield_time_ms \
    max_output_tokens max_output_length max_output_size run_in_background is_background run_async tty login prefix_rule";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Script {
    /// As it would be typed.
    pub text: String,
    /// The words of each simple command, with quotes removed. A word that the shell would expand is as written.
    /// Those inside substitutions, loops, `eval`, `sh -c`, `sudo` and the like are listed too. None is empty.
    pub commands: Vec<Vec<String>>,
    /// It is only commands of literal words, joined by `&&`, `||`, `|`, `;` or new lines, so `commands` says it all.
    pub is_plain: bool,
    /// It may run commands that are not listed: a name is computed, or it is malformed or over a limit.
    pub is_opaque: bool,
    /// It is plain, and each command is known to change nothing and to start no other program.
    pub is_read_only: bool,
}

impl Script {
    pub fn parse(text: &str) -> Self {
        Self::of(text.to_owned(), &[text], true, false)
    }

    fn of(text: String, parts: &[&str], has_plain_options: bool, has_directory: bool) -> Self {
        let parse::Found { commands, is_plain, is_opaque } = parse::commands_in(parts);
        let is_plain = is_plain && has_plain_options;
        let is_read_only = is_plain && read_only::holds(&commands, has_directory);
        Self { text, commands, is_plain, is_opaque, is_read_only }
    }
}

/// None unless the tool's name says that it is a shell, and its arguments hold a script.
pub fn script_of(call: &ToolCall) -> Option<Script> {
    is_shell(&call.name).then(|| script_in(&call.args))?
}

/// Whether a tool of this name takes a script for a POSIX shell.
pub fn is_shell(name: &str) -> bool {
    let name: String = name.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_lowercase();
    let parts = ["bash", "shell", "terminal", "execcommand", "executecommand", "runcommand"];
    let is_named = parts.iter().any(|part| name.contains(part))
        || matches!(name.as_str(), "sh" | "monitor" | "containerexec");
    is_named && !name.contains("powershell")
}

/// The script in the arguments of a tool that is known to be a shell.
pub fn script_in(args: &Value) -> Option<Script> {
    let args = args.as_object()?;
    let (key, value) = SCRIPT_KEYS.iter().find_map(|key| Some((*key, args.get(*key)?)))?;
    let has_directory = DIRECTORY_KEYS.iter().any(|key| args.get(*key).is_some_and(|it| !is_unset(it)));
    let script =
        |parts: &[&str]| Script::of(parts.join("\n"), parts, has_plain_options(args, key), has_directory);
    let mut script = match value {
        Value::String(text) => script(&[text]),
        Value::Array(items) => {
            let items: Vec<&str> = items.iter().map(Value::as_str).collect::<Option<_>>()?;
            match items.as_slice() {
                scripts if key == "commands" => script(scripts),
                [shell, "-c" | "-lc", text] if is_system_shell(shell) => script(&[text]),
                words => script(&[&words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ")]),
            }
        }
        _ => return None,
    };
    // The tool may read the other one.
    let is_rival =
        |other: &String| other != key && SCRIPT_KEYS.iter().any(|it| other.eq_ignore_ascii_case(it));
    script.is_opaque |= args.iter().any(|(other, value)| is_rival(other) && !is_unset(value));
    Some(script)
}

fn has_plain_options(args: &Map<String, Value>, script_key: &str) -> bool {
    args.iter().all(|(key, value)| {
        key == script_key
            || is_unset(value)
            || DIRECTORY_KEYS.contains(&key.as_str())
            || HARMLESS_KEYS.split_whitespace().any(|harmless| harmless == key)
            || (key == "shell" && (value.is_boolean() || value.as_str().is_some_and(is_system_shell)))
    })
}

fn is_unset(value: &Value) -> bool {
    value.is_null() || *value == false || *value == "" || value.as_object().is_some_and(Map::is_empty)
}

/// Not `./bash`, which could be any program.
fn is_system_shell(program: &str) -> bool {
    let name = program.strip_prefix("/bin/").or(program.strip_prefix("/usr/bin/")).unwrap_or(program);
    matches!(name, "sh" | "bash" | "zsh" | "dash")
}

/// A word as it must be typed for a shell to pass it on unchanged.
pub fn quoted(word: &str) -> String {
    let is_bare = |c: char| c.is_ascii_alphanumeric() || "_-./:@,+".contains(c);
    if !word.is_empty() && word.chars().all(is_bare) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r#"'"'"'"#))
    }
}

/// `rm` for `/bin/rm`.
pub fn program_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}
