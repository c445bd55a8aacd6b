//! `secret = { git = { host = "github.com" } }`: the token with which the user's own `gh` or git logs in there.

use schemars::JsonSchema;
use serde::Deserialize;

use super::Command;
use crate::base::target::Target;
use crate::config::values::List;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "Written")]
pub struct GitLogin {
    pub host: String,
    pub env: List<String>,
    pub gh: Command,
    pub git: Command,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Written {
    host: String,
    /// If one of these variables is set, it holds the token, and no program is asked.
    #[serde(default)]
    env: List<String>,
}

impl TryFrom<Written> for GitLogin {
    type Error = String;

    fn try_from(Written { host, env }: Written) -> Result<Self, String> {
        let host = Target::parse(&host, true)?.authority();
        let command =
            |words: &[&str]| Command::try_from(List(words.iter().map(|it| (*it).to_owned()).collect()));
        let (gh, git) = (
            command(&["gh", "auth", "token", "--hostname", &host])?,
            command(&["git", "credential", "fill"])?,
        );
        Ok(Self { host, env, gh, git })
    }
}
