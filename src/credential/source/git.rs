//! The user's own login at a git host: that of `gh`, or else that of git's credential helper.

use anyhow::{Context, Result};

use super::command;
use crate::config::secret::GitLogin;

/// Nobody is there to answer a prompt. With no repository, git reads only the user's and the system's config.
const UNATTENDED: [(&str, &str); 5] = [
    ("GIT_DIR", "/dev/null"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("GIT_ASKPASS", ""),
    ("GCM_INTERACTIVE", "never"),
    ("GH_PROMPT_DISABLED", "1"),
];

pub async fn token(login: &GitLogin) -> Result<String> {
    let GitLogin { host, env, gh, git } = login;
    if let Ok(token) = command::run_with(gh, &UNATTENDED, "").await {
        return Ok(token);
    }
    let answer = command::run_with(git, &UNATTENDED, &format!("protocol=https\nhost={host}\n\n")).await;
    let answer = answer.unwrap_or_default();
    let field = |name: &str| answer.lines().find_map(|line| line.strip_prefix(name));
    // An older way to store a token is as the user, with this for a password.
    let token = match field("password=") {
        Some("" | "x-oauth-basic") => field("username="),
        password => password,
    };
    token.map(str::to_owned).with_context(|| {
        let unset =
            if env.is_empty() { String::new() } else { format!("{} is not set, and ", env.join(" or ")) };
        format!("{unset}neither `gh` nor git's credential helper has a login for {host}")
    })
}
