//! What the command `claude`, `codex`, `gemini` or `opencode` adds to a policy that leaves the choice open.

use std::ffi::OsString;
use std::path::Path;

use http::{Method, Uri};
use serde_json::Value;

use super::file::ProfileFile;
use super::program::Program;
use super::rule::{Opened, Rule};
use super::source::read_text;
use super::values::{List, Verdict};
use super::{Options, preset};
use crate::base::target::Target;
use crate::matcher::scope::MethodName;

/// How the names begin of the rules for the user's MCP servers.
pub const MCP_RULE: &str = "your MCP server at ";
const GITHUB_TOKENS: [&str; 2] = ["GH_TOKEN", "GITHUB_TOKEN"];
const MAX_SERVERS: usize = 100;

#[derive(Clone, Debug)]
pub struct Agent {
    pub preset: &'static str,
    /// From the user's own settings and command line. A project's settings may have come with a clone.
    mcp_servers: Vec<Uri>,
}

impl Agent {
    /// Reads no settings, so it knows of no MCP server.
    pub fn named(program: &Path) -> Option<Self> {
        Some(Self { preset: preset::for_command(program)?, mcp_servers: Vec::new() })
    }

    pub fn of(command: &[OsString]) -> Option<Self> {
        let (program, arguments) = command.split_first()?;
        let mut agent = Self::named(program.as_ref())?;
        let files = Program::for_command(program.as_ref()).into_iter().flat_map(|it| it.paths(&it.settings));
        let mut texts: Vec<_> = files.filter_map(|path| text_of(&path)).collect();
        let given = arguments.windows(2).filter(|pair| pair[0] == "--mcp-config").map(|pair| &pair[1]);
        texts.extend(
            given.map(|it| text_of(it.as_ref()).unwrap_or_else(|| it.to_string_lossy().into_owned())),
        );

        let here = std::env::current_dir().unwrap_or_default();
        for text in texts {
            let settings: Value =
                serde_json::from_str(&text).ok().or_else(|| toml::from_str(&text).ok()).unwrap_or_default();
            let of_project = here.ancestors().filter_map(|path| settings["projects"].get(path.to_str()?));
            agent.mcp_servers.extend(of_project.chain([&settings]).flat_map(servers_in));
        }
        agent.mcp_servers.truncate(MAX_SERVERS);
        Some(agent)
    }

    /// None where the user has chosen presets or a default, unless `pick_presets` asks for them. Only the agent's own
    /// beside the user's rules.
    pub(super) fn presets(&self, file: &ProfileFile, options: &Options) -> Vec<&'static str> {
        let is_named = options.presets.iter().any(|name| name.trim().eq_ignore_ascii_case(self.preset));
        let default = file.policy.default.as_ref().map(|default| *default.get_ref());
        let is_open = match file.policy.pick_presets {
            true => default != Some(Verdict::Deny),
            false => {
                options.profile() == super::DEFAULT_PROFILE
                    && file.policy.presets.is_none()
                    && default.is_none()
            }
        };
        if is_named || !is_open {
            return Vec::new();
        }
        let mut presets = vec![self.preset];
        // An exception to a preset's question counts on that preset.
        if file.rule.iter().all(|rule| !rule.get_ref().overrides.is_empty()) {
            presets.push("packages");
            presets
                .extend(GITHUB_TOKENS.iter().any(|name| options.env.get(name).is_some()).then_some("github"));
        }
        presets
    }

    /// They let the handshake and the listings through. A tool call is judged by itself, and asks by default.
    pub(super) fn mcp_rules(&self) -> impl Iterator<Item = Rule> {
        self.mcp_servers.iter().filter_map(|url| {
            let target = Target::from_url(url).ok().filter(|_| !url.to_string().contains(['*', '$', '{']))?;
            let is_literal = target.host.ip().is_some() || target.host.is_localhost();
            let internal = if is_literal { Opened::Everything } else { Opened::Nothing };
            Some(Rule {
                name: format!("{MCP_RULE}{}", target.authority()),
                method: Some(List([Method::GET, Method::POST, Method::DELETE].map(MethodName).into())),
                path: Some(List(vec![url.path().parse().ok()?, "/.well-known/**".parse().ok()?])),
                ..Rule::allowing(target.authority().parse().ok()?, internal)
            })
        })
    }
}

fn text_of(path: &Path) -> Option<String> {
    path.is_file().then(|| read_text(path).ok()).flatten()
}

fn servers_in(settings: &Value) -> Vec<Uri> {
    let tables = ["mcpServers", "mcp_servers", "mcp"].into_iter().filter_map(|key| settings[key].as_object());
    let servers = tables.flat_map(|table| table.values()).filter(|server| server["enabled"] != false);
    servers.filter_map(|server| server["httpUrl"].as_str().or(server["url"].as_str())?.parse().ok()).collect()
}
