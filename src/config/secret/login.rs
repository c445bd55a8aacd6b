//! `secret = { login = "claude-code" }`: the subscription login of a coding agent.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::config::environment::Environment;
use crate::config::source::read_text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Cli {
    ClaudeCode,
    Codex,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "Cli")]
pub struct Login {
    pub cli: Cli,
    pub file: PathBuf,
    /// If it is set, it holds a lasting token that takes the file's place.
    pub variable: Option<String>,
}

impl From<Cli> for Login {
    fn from(cli: Cli) -> Self {
        let (moved_by, usual, name, variable) = match cli {
            Cli::ClaudeCode => {
                ("CLAUDE_CONFIG_DIR", ".claude", ".credentials.json", Some("CLAUDE_CODE_OAUTH_TOKEN"))
            }
            Cli::Codex => ("CODEX_HOME", ".codex", "auth.json", None),
        };
        // Neither a `.env` file nor a relative path may choose whose login is used.
        let moved =
            Environment::of_process().get(moved_by).map(PathBuf::from).filter(|path| path.is_absolute());
        let home = std::env::home_dir().filter(|home| home.is_absolute()).unwrap_or_else(|| "/".into());
        let file = moved.unwrap_or_else(|| home.join(usual)).join(name);
        Self { cli, file, variable: variable.map(str::to_owned) }
    }
}

impl Cli {
    /// Where its file has the access token, as a JSON pointer.
    pub fn access_token(self) -> &'static str {
        match self {
            Self::ClaudeCode => "/claudeAiOauth/accessToken",
            Self::Codex => "/tokens/access_token",
        }
    }
}

impl Login {
    /// Whether the program, started with these variables, would use its login.
    pub(in crate::config) fn is_in_use(&self, env: &Environment) -> bool {
        let file: Option<Value> =
            read_text(&self.file).ok().and_then(|text| serde_json::from_str(&text).ok());
        let has_token = file.is_some_and(|file| {
            file.pointer(self.cli.access_token())
                .and_then(Value::as_str)
                .is_some_and(|token| !token.is_empty())
        });
        let is_overridden = self.cli == Cli::Codex && env.get("CODEX_API_KEY").is_some();
        (has_token || self.variable.iter().any(|name| env.get(name).is_some())) && !is_overridden
    }
}
