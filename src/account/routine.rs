//! Telling apart the refusals that need nobody's attention, so that a run's summary and its account count alike.

use crate::audit::Record;
use crate::base::refusal::Reason;
use crate::config::preset;

/// On its first start Claude Code tries SSH for its plugins, and then uses HTTPS. A rule in its preset that denied
/// this would also overrule `--allow-tcp`.
const SSH_PROBE: &str = "CONNECT tcp://github.com:22";

#[derive(Default)]
pub struct Routine {
    expects_ssh_probe: bool,
}

impl Routine {
    pub fn of_command(command: Option<&str>) -> Self {
        let preset = command.and_then(|command| preset::for_command(command.as_ref()));
        Self { expects_ssh_probe: preset == Some("claude-code") }
    }

    /// The rule or other cause, if this is a refusal of what a program sends by itself and goes on without.
    pub fn cause<'a>(&mut self, record: &'a Record) -> Option<&'a str> {
        let reason = record.reason.as_deref()?;
        if record.action.as_deref() == Some(SSH_PROBE) && std::mem::take(&mut self.expects_ssh_probe) {
            return Some("Claude Code's try of SSH");
        }
        record
            .rule
            .as_deref()
            .filter(|rule| reason == Reason::PolicyDenied.code() && preset::is_routine_denial(rule))
    }
}
