//! What a file in a project is, going by its name. Letter case is ignored, as some file systems do.

use std::ffi::{OsStr, OsString};

/// Other people's packages. They ship editor settings that nothing reads, and a checkpoint leaves them out.
pub const DEPENDENCIES: [&str; 2] = ["node_modules", "site-packages"];

/// A shell, an editor, git or an agent runs what these say, unasked. All but the first row are files.
#[rustfmt::skip]
pub const AUTORUN: &[&str] = &[
    ".vscode", ".idea", ".zed", ".devcontainer", ".husky", ".claude", ".codex", ".cursor", ".gemini", ".opencode", ".windsurf", ".kiro",
    ".envrc", ".mcp.json", "opencode.json", "opencode.jsonc", ".devcontainer.json", ".aider.conf.yml", ".dir-locals.el", ".nvim.lua", ".exrc",
    ".pre-commit-config.yaml", "lefthook.yml", "lefthook.yaml", ".lefthook.yml", "lefthook-local.yml", "mise.toml", ".mise.toml", "mise.local.toml",
];

#[rustfmt::skip]
const INSTRUCTIONS: &[&str] = &[
    "AGENTS.md", "AGENTS.override.md", "CLAUDE.md", "CLAUDE.local.md", "GEMINI.md", "MEMORY.md", "SKILL.md",
    "copilot-instructions.md", ".cursorrules", ".windsurfrules", ".clinerules",
];

const TEMPLATES: [&str; 5] = ["example", "sample", "template", "dist", "defaults"];
/// In the name of a file that has been set aside, where it ends the name or comes before a number.
const SET_ASIDE: &str = ".held";

/// How secrets are written in a file. It is stored, so a new one goes last.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Format {
    /// `NAME=value`, shell, INI or YAML.
    Lines,
    Npmrc,
    /// JSON or TOML.
    Settings,
    GitConfig,
    /// It is all secret.
    Logins,
    /// Only the keys that Tollgate knows are looked for.
    Prose,
}

impl Format {
    /// None if files of this name do not usually hold secrets.
    pub fn of_secret_file(name: &OsStr) -> Option<Self> {
        let name = before_it_was_set_aside(name);
        if is_env_file(name) || is_one_of(name, &[".flaskenv", ".dev.vars", ".pypirc", ".yarnrc.yml"]) {
            Some(Self::Lines)
        } else if is_one_of(name, &[".npmrc"]) {
            Some(Self::Npmrc)
        } else if is_one_of(name, &[".netrc", ".git-credentials", ".pgpass"]) {
            Some(Self::Logins)
        } else {
            is_one_of(name, &[".mcp.json", "opencode.json"]).then_some(Self::Settings)
        }
    }

    /// For a file that is known to hold a program's settings.
    pub fn of_settings(name: &OsStr) -> Self {
        let is_structured = ends_with(name, ".json") || ends_with(name, ".toml");
        Self::of_secret_file(name).unwrap_or(if is_structured { Self::Settings } else { Self::Lines })
    }
}

pub fn is_env_file(name: &OsStr) -> bool {
    let starts = name.as_encoded_bytes().get(..4).is_some_and(|start| start.eq_ignore_ascii_case(b".env"));
    (starts || ends_with(name, ".env")) && !TEMPLATES.iter().any(|end| ends_with(name, end))
}

pub fn is_autorun(name: &OsStr) -> bool {
    is_one_of(name, AUTORUN) || ends_with(name, ".code-workspace")
}

pub fn is_instructions(name: &OsStr) -> bool {
    is_one_of(name, INSTRUCTIONS)
}

/// Whether nothing runs a file of this name, even in a directory of hooks.
pub fn is_inert(name: &OsStr) -> bool {
    ends_with(name, ".sample") || before_it_was_set_aside(name) != name
}

pub fn before_it_was_set_aside(name: &OsStr) -> &OsStr {
    let earlier = name
        .to_str()
        .and_then(|it| it.trim_end_matches(|c: char| c.is_ascii_digit()).strip_suffix(SET_ASIDE));
    earlier.map_or(name, OsStr::new)
}

/// `NAME.held`, then `NAME.held2` and so on.
pub fn set_aside_names(name: &OsStr) -> impl Iterator<Item = OsString> {
    let mut start = name.to_string_lossy().into_owned();
    // A name has at most 255 bytes.
    start.truncate(start.floor_char_boundary(230));
    let numbers = [String::new()].into_iter().chain((2u64..).map(|number| number.to_string()));
    numbers.map(move |number| format!("{start}{SET_ASIDE}{number}").into())
}

pub fn is_one_of(name: &OsStr, names: &[&str]) -> bool {
    names.iter().any(|known| name.eq_ignore_ascii_case(known))
}

pub fn ends_with(name: &OsStr, end: &str) -> bool {
    let name = name.as_encoded_bytes();
    name.len().checked_sub(end.len()).is_some_and(|at| name[at..].eq_ignore_ascii_case(end.as_bytes()))
}
