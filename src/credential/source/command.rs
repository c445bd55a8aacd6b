//! A secret that a program prints.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::base::children;
use crate::config::secret::Command;

/// Long enough for a person to unlock a password manager.
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OUTPUT: u64 = 64 << 10;

pub async fn run(config: &Command) -> Result<String> {
    run_with(config, &[], "").await
}

/// With further variables, and a short text as its input.
pub async fn run_with(config: &Command, variables: &[(&str, &str)], input: &str) -> Result<String> {
    let output = run_within(config, variables, input, TIMEOUT).await;
    output.with_context(|| format!("the command `{}` failed", config.name))
}

async fn run_within(
    config: &Command,
    variables: &[(&str, &str)],
    input: &str,
    timeout: Duration,
) -> Result<String> {
    let program = config.program.as_ref().context("it is not on PATH, outside the working directory")?;
    let mut command = tokio::process::Command::new(program);
    // Many programs load settings or code from where they start.
    command.args(&config.arguments).current_dir("/").env("PATH", std::env::join_paths(&config.search)?);
    command.envs(variables.iter().copied());
    // Its errors may hold the secret, which is not yet known and so cannot be scrubbed.
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut helper = children::spawn(&mut command)?;
    let finish = async {
        if let Some(mut stdin) = helper.child.stdin.take() {
            // It may have ended without reading.
            stdin.write_all(input.as_bytes()).await.ok();
        }
        let (stdout, mut output) = (helper.child.stdout.take().context("it has no output")?, Vec::new());
        stdout.take(MAX_OUTPUT + 1).read_to_end(&mut output).await?;
        ensure!(output.len() as u64 <= MAX_OUTPUT, "it printed more than {} KiB", MAX_OUTPUT >> 10);
        let status = helper.child.wait().await?;
        ensure!(status.success(), "it ended with {status}; run it yourself to see why");
        ensure!(!output.trim_ascii().is_empty(), "it printed nothing");
        String::from_utf8(output).ok().context("what it printed is not UTF-8")
    };
    let in_time = tokio::time::timeout(timeout, finish).await.ok();
    in_time.with_context(|| format!("it did not finish within {} seconds", timeout.as_secs()))?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn one_that_hangs_is_given_up() {
        let (name, arguments) = ("sleep".to_owned(), vec!["30".to_owned()]);
        let config = Command { name, arguments, program: Some("/bin/sleep".into()), search: Vec::new() };
        let error = run_within(&config, &[], "", Duration::from_millis(50)).await.unwrap_err();
        assert!(error.to_string().contains("did not finish"), "{error}");
    }
}
