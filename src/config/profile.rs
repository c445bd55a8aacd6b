//! A profile as it is enforced: the user's rules, then the presets', then those of the command line.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use toml::Spanned;

use super::credential::{Credential, SecretSource};
use super::file::{Limits, ProfileFile, Test};
use super::program::Program;
use super::rule::{Opened, Rule};
use super::rule_index::RuleIndex;
use super::source::Source;
use super::tool_server::{ReplyTool, ToolServer};
use super::values::{List, Verdict};
use super::{Options, preset};
use crate::base::target::Host;
use crate::base::text::did_you_mean;
use crate::matcher::pattern::HostPattern;

#[derive(Debug)]
pub struct Profile {
    pub name: String,
    pub limits: Limits,
    pub default: Verdict,
    pub allow_observe: bool,
    pub presets: Vec<String>,
    /// Those of them that are on because of the command's name.
    pub picked_presets: Vec<&'static str>,
    pub rules: Vec<Arc<Rule>>,
    pub credentials: Vec<Arc<Credential>>,
    pub tool_servers: Vec<Arc<ToolServer>>,
    pub reply_tools: Vec<Arc<ReplyTool>>,
    pub programs: Vec<Program>,
    /// Those that a run starts with.
    pub marks: Vec<String>,
    pub tests: Vec<Test>,
    /// Of the rules for HTTP actions, and of those for tool actions.
    indexes: [RuleIndex; 2],
}

impl Profile {
    /// The rules for tool or HTTP actions, in order. The index skips most of those for other hosts and, if a path is
    /// given, for other paths.
    pub fn rules_near(
        &self,
        host: &Host,
        path: Option<&str>,
        for_tools: bool,
    ) -> impl Iterator<Item = &Arc<Rule>> + Clone {
        let places = self.indexes[usize::from(for_tools)].candidates(host, path);
        places.into_iter().filter_map(|place| self.rules.get(place))
    }

    /// The hosts named by rules that can let a request through.
    pub fn reachable_hosts(&self) -> impl Iterator<Item = &HostPattern> {
        self.admitted_hosts(false)
    }

    /// The hosts named by rules that can let a TCP connection through.
    pub fn tcp_hosts(&self) -> impl Iterator<Item = &HostPattern> {
        self.admitted_hosts(true)
    }

    fn admitted_hosts(&self, is_tcp: bool) -> impl Iterator<Item = &HostPattern> {
        let rules = self.rules.iter().filter(move |rule| rule.can_admit() && rule.is_tcp() == is_tcp);
        rules.flat_map(|rule| rule.host.iter().flat_map(|hosts| hosts.iter()))
    }

    /// From `top` it inherits the `always` rules, and where tool calls are found, without which those would miss them.
    pub(super) fn assemble(
        name: &str,
        file: ProfileFile,
        top: Option<&Self>,
        source: &Source,
        options: &Options,
    ) -> Result<Self> {
        let default = match &file.policy.default {
            Some(default) if *default.get_ref() == Verdict::Allow => {
                let message = "`policy.default` is \"deny\" or \"ask\"; to allow every public host, add a rule \
                               with host = \"*\"";
                return Err(source.error(default.span(), message));
            }
            Some(default) => *default.get_ref(),
            None if options.for_run => Verdict::Ask,
            None => Verdict::Deny,
        };
        let inherited: Vec<_> =
            top.iter().flat_map(|top| &top.rules).filter(|rule| rule.always).cloned().collect();
        let is_chosen = name == options.profile();
        let agent = options.agent.as_ref().filter(|_| is_chosen);
        let picked_presets = agent.map(|agent| agent.presets(&file, options)).unwrap_or_default();
        let mut profile = Self {
            name: name.to_owned(),
            limits: file.limits,
            default,
            allow_observe: file.policy.allow_observe,
            presets: Vec::new(),
            picked_presets: picked_presets.clone(),
            rules: inherited.clone(),
            marks: file.policy.marks.0,
            tool_servers: top.map(|top| top.tool_servers.clone()).unwrap_or_default(),
            reply_tools: top.map(|top| top.reply_tools.clone()).unwrap_or_default(),
            programs: file.program.into_iter().map(|program| program.resolve(source)).collect(),
            credentials: Vec::new(),
            tests: file.test,
            indexes: Default::default(),
        };
        let uninspected = file.rule.iter().filter(|rule| !rule.get_ref().intercept);
        let uninspected: Vec<_> =
            uninspected.map(|rule| (rule.span(), rule.get_ref().host.clone())).collect();
        let exceptions = file.rule.iter().map(|rule| (rule.span(), rule.get_ref().overrides.to_vec()));
        let exceptions: Vec<_> = exceptions.collect();
        profile.add_rules(file.rule, source)?;
        profile.add_credentials(file.credential, source, options)?;
        for server in file.tool_server {
            server.get_ref().validate().map_err(|why| {
                source.error(server.span(), &format!("tool server {:?}: {why}", server.get_ref().name))
            })?;
            profile.tool_servers.push(server.into_inner().into());
        }
        for tool in file.reply_tool {
            tool.get_ref().validate().map_err(|why| {
                source.error(tool.span(), &format!("reply tool {:?}: {why}", tool.get_ref().name))
            })?;
            profile.reply_tools.push(tool.into_inner().into());
        }

        match file.policy.presets {
            Some(names) => {
                let added = names.get_ref().iter().try_for_each(|name| profile.add_preset(name, options));
                added.map_err(|error| source.error(names.span(), &format!("{error:#}")))?;
            }
            None if options.for_run && is_chosen => {
                preset::for_keys_in(&options.env)
                    .iter()
                    .try_for_each(|name| profile.add_preset(name, options))?;
            }
            None => {}
        }
        if is_chosen {
            options.presets.iter().try_for_each(|name| profile.add_preset(name, options))?;
            picked_presets.iter().try_for_each(|name| profile.add_preset(name, options))?;
            let allow = |hosts: &[HostPattern], opened: Opened| -> Vec<_> {
                hosts.iter().map(|host| Arc::new(Rule::allowing(host.clone(), opened.clone()))).collect()
            };
            profile.rules.extend(allow(&options.allow_internal, Opened::Everything));
            profile.rules.extend(allow(&options.allow, Opened::Nothing));
            let tcp =
                |host: &HostPattern| Arc::new(Rule::allowing_tcp(host.clone(), &options.allow_internal));
            profile.rules.extend(options.allow_tcp.iter().map(tcp));
        }
        if let Some(agent) = agent
            && default == Verdict::Ask
            && profile.presets.iter().any(|name| name == agent.preset)
        {
            profile.rules.extend(agent.mcp_rules().map(Arc::new));
        }
        for (span, names) in exceptions {
            let checked = names.iter().try_for_each(|name| profile.check_override(name, &inherited));
            checked.map_err(|message| source.error(span, &message))?;
        }
        if let Some(names) = file.policy.disable {
            profile
                .disable(names.get_ref(), &inherited)
                .map_err(|message| source.error(names.span(), &message))?;
        }
        for (span, hosts) in uninspected {
            profile
                .refuse_credential_on(&hosts.unwrap_or_default())
                .map_err(|message| source.error(span, &message))?;
        }
        profile.indexes = [false, true].map(|for_tools| RuleIndex::new(&profile.rules, for_tools));
        Ok(profile)
    }

    fn add_rules(&mut self, rules: Vec<Spanned<Rule>>, source: &Source) -> Result<()> {
        let mut names = HashSet::new();
        for (index, rule) in rules.into_iter().enumerate() {
            let (span, mut rule) = (rule.span(), rule.into_inner());
            rule.complete_name(index);
            let repeated = (!names.insert(rule.name.clone())).then_some("another rule has this name");
            if let Some(problem) = rule.validate().err().or(repeated) {
                return Err(source.error(span, &format!("rule {:?}: {problem}", rule.name)));
            }
            self.rules.push(Arc::new(rule));
        }
        Ok(())
    }

    fn add_credentials(
        &mut self,
        credentials: Vec<Spanned<Credential>>,
        source: &Source,
        options: &Options,
    ) -> Result<()> {
        for credential in credentials {
            let (span, mut credential) = (credential.span(), credential.into_inner());
            credential.complete_env();
            credential.follow_base_url(&options.env);
            let repeated = self
                .rival_of(&credential)
                .map(|rival| format!("the credential {:?} has the same name or the same `env`", rival.name));
            if let Some(problem) = credential.validate().err().or(repeated) {
                return Err(source.error(span, &format!("credential {:?}: {problem}", credential.name)));
            }
            credential.secret.prefer_variables(&options.env, true);
            credential.secret.resolve(source);
            self.credentials.push(Arc::new(credential));
        }
        Ok(())
    }

    fn rival_of(&self, new: &Credential) -> Option<&Arc<Credential>> {
        self.credentials
            .iter()
            .find(|old| old.name == new.name || old.env.iter().any(|name| new.env.contains(name)))
    }

    fn add_preset(&mut self, name: &str, options: &Options) -> Result<()> {
        let name = name.trim().to_lowercase();
        if self.presets.contains(&name) {
            return Ok(());
        }
        let preset = preset::load(&name, &options.env)?;
        let mut git_hosts = Vec::new();
        for mut rule in preset.rule.into_iter().map(Spanned::into_inner) {
            if rule.tool.iter().flat_map(|tools| tools.iter()).any(|tool| tool.text() == "git.push") {
                git_hosts.extend(rule.host.iter().flat_map(|hosts| hosts.iter().cloned()));
            }
            rule.name = format!("{name}/{}", rule.name);
            self.rules.push(Arc::new(rule));
        }
        for mut credential in preset.credential.into_iter().map(Spanned::into_inner) {
            // A gateway uses its operator's subscription only if the config says so.
            if let SecretSource::Login(login) = &credential.secret
                && !(options.for_run && login.is_in_use(&options.env))
            {
                continue;
            }
            credential.secret.prefer_variables(&options.env, options.for_run);
            credential.secret.resolve(&Source::default());
            credential.is_from_preset = true;
            credential.git_hosts = Some(git_hosts.clone());
            credential.follow_base_url(&options.env);
            // The user's own credential takes the place of the preset's.
            if self.rival_of(&credential).is_none() {
                preset::host_variables(&name)
                    .try_for_each(|host| credential.check_destination(&options.env, host))?;
                self.credentials.push(Arc::new(credential));
            }
        }
        self.tool_servers.extend(preset.tool_server.into_iter().map(|server| server.into_inner().into()));
        self.reply_tools.extend(preset.reply_tool.into_iter().map(|tool| tool.into_inner().into()));
        self.programs.extend(preset.program);
        self.presets.push(name);
        let builds_on = preset.policy.presets.map(Spanned::into_inner).unwrap_or_default();
        builds_on.iter().try_for_each(|name| self.add_preset(name, options))
    }

    fn check_override(&self, name: &str, inherited: &[Arc<Rule>]) -> Result<(), String> {
        let is_off = |preset: &str| preset != "leak-guard" && !self.presets.iter().any(|on| on == preset);
        let is_inherited = inherited.iter().any(|rule| rule.name == name);
        match self.rules.iter().find(|rule| rule.name == name) {
            Some(_) if is_inherited => {
                Err(format!("{name:?} is an `always` rule of the top level, which a profile cannot override"))
            }
            Some(rule) if rule.can_be_overridden() => Ok(()),
            None if preset::of_rule(name).is_some_and(is_off) => Ok(()),
            _ => {
                let questions = self.rules.iter().filter(|rule| rule.can_be_overridden());
                Err(format!(
                    "{name:?} cannot be overridden: `overrides` takes a preset's question, and no denial, rule of \
                     yours or rule of leak-guard.{}",
                    did_you_mean(name, questions.map(|rule| rule.name.as_str()))
                ))
            }
        }
    }

    fn disable(&mut self, names: &List<String>, inherited: &[Arc<Rule>]) -> Result<(), String> {
        for name in names.iter() {
            // Which presets are on may depend on the flags, so a rule of one that is off is no mistake.
            let preset_is_off = name.split_once('/').is_some_and(|(preset, _)| {
                !self.presets.iter().any(|on| on == preset)
                    && preset::PRESETS.iter().any(|(known, _)| *known == preset)
            });
            if inherited.iter().any(|rule| rule.name == *name) {
                return Err(format!(
                    "{name:?} is an `always` rule of the top level, which a profile cannot disable"
                ));
            }
            if !preset_is_off && !self.rules.iter().any(|rule| rule.name == *name) {
                let suggestion = did_you_mean(name, self.rules.iter().map(|rule| rule.name.as_str()));
                return Err(format!("there is no rule {name:?} to disable.{suggestion}"));
            }
        }
        self.rules.retain(|rule| !names.contains(&rule.name));
        Ok(())
    }

    fn refuse_credential_on(&self, hosts: &[HostPattern]) -> Result<(), String> {
        let overlaps = |own: &HostPattern| hosts.iter().any(|host| host.overlaps(own));
        match self.credentials.iter().find(|credential| credential.host.iter().any(overlaps)) {
            Some(credential) => Err(format!(
                "`intercept = false` covers a host of the credential {:?}, and a key cannot be swapped in a \
                 connection that is not intercepted",
                credential.name
            )),
            None => Ok(()),
        }
    }
}
