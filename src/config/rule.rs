//! `[[rule]]`.

use std::net::IpAddr;
use std::num::NonZeroU8;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

use super::access::Member;
use super::preset;
use super::values::{List, Verdict};
use crate::base::money::Money;
use crate::base::target::Host;
use crate::matcher::condition::Condition;
use crate::matcher::pattern::{HostPattern, NamePattern, PathPattern, Ports};
use crate::matcher::scope::MethodName;

/// A filter that is left out matches everything; an empty list matches nothing.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    #[serde(default)]
    pub name: String,
    pub action: Verdict,
    pub host: Option<List<HostPattern>>,
    /// Without it the rule is for HTTP, and if it asks or denies, it restricts TCP too.
    pub protocol: Option<RuleProtocol>,
    pub method: Option<List<MethodName>>,
    pub path: Option<List<PathPattern>>,
    pub tool: Option<List<NamePattern>>,
    pub when: Option<Condition>,
    #[serde(default)]
    pub always: bool,
    /// With `allow`: the presets' questions that are not asked where this rule decides, such as "github/pushes".
    #[serde(default)]
    pub overrides: List<String>,
    #[serde(default)]
    pub marks: List<String>,
    #[serde(default)]
    pub internal: Opened,
    #[serde(default = "yes")]
    pub intercept: bool,
    /// Pins the document that a matching GET fetches.
    #[serde(default)]
    pub pin: bool,
    /// What to set aside for a model call whose cost has no provable bound.
    pub reserve_usd: Option<Money>,
    /// A flat price for each call.
    pub price_usd: Option<Money>,
    /// Who may approve what it holds.
    pub approvers: Option<List<Member>>,
    pub min_approvers: Option<NonZeroU8>,
    #[serde(default)]
    pub exclude_owner: bool,
    /// It also tightens the verdict of an earlier rule that does not spell out the host.
    #[serde(default)]
    pub over_wildcards: bool,
    /// Lets a launcher decide what it holds in their own runs, without the role `approver`.
    #[serde(default)]
    pub owner_may_approve: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RuleProtocol {
    /// HTTP and what it carries, and no TCP connection
    Http,
    /// Connections whose bytes pass unread
    Tcp,
}

fn yes() -> bool {
    true
}

/// Web servers share addresses and go by a `Host` header that TCP does not show. So a wildcard there could lead,
/// unread, to any host that is metered or has a credential.
pub fn too_wide_for_tcp(host: &HostPattern) -> Option<&'static str> {
    (host.host().is_none() && matches!(host.ports(), Ports::Only(80 | 443))).then_some(
        "unread TCP on port 80 or 443 could reach a metered host through any server that a `*` matches. \
         Name each host, or allow HTTP instead",
    )
}

impl Rule {
    /// The rule that `--allow` stands for.
    pub fn allowing(host: HostPattern, internal: Opened) -> Self {
        let flag = if internal == Opened::Nothing { "--allow" } else { "--allow-internal" };
        Self {
            name: format!("{flag} {host}"),
            action: Verdict::Allow,
            host: Some(List(vec![host])),
            protocol: None,
            method: None,
            path: None,
            tool: None,
            when: None,
            always: false,
            overrides: List::default(),
            marks: List::default(),
            internal,
            intercept: true,
            pin: false,
            reserve_usd: None,
            price_usd: None,
            approvers: None,
            min_approvers: None,
            exclude_owner: false,
            over_wildcards: false,
            owner_may_approve: false,
        }
    }

    /// The rule that `--allow-tcp` stands for. Whoever types an address or `localhost` knows where it leads. A name
    /// could lead anywhere, so it must also be among those of `--allow-internal` to lead to an internal address.
    pub fn allowing_tcp(host: HostPattern, allow_internal: &[HostPattern]) -> Self {
        let is_literal = host.is_for_addresses()
            || host.host().is_some_and(|host| host.ip().is_some() || host.is_localhost());
        let is_opened = allow_internal.iter().any(|opened| opened.covers(&host));
        let name = format!("{}--allow-tcp {host}", if is_opened { "--allow-internal " } else { "" });
        let internal = if is_literal || is_opened { Opened::Everything } else { Opened::Nothing };
        Self { name, protocol: Some(RuleProtocol::Tcp), ..Self::allowing(host, internal) }
    }

    /// Whether it is a preset's question, to which a user's rule can make an exception. `leak-guard` is there for
    /// calls that are otherwise allowed, so nothing is an exception to it.
    pub fn can_be_overridden(&self) -> bool {
        self.action == Verdict::Ask
            && !self.restricts_approval()
            && preset::of_rule(&self.name).is_some_and(|preset| preset != "leak-guard")
    }

    pub fn is_exception_to(&self, other: &Self) -> bool {
        self.overrides.contains(&other.name) && other.can_be_overridden()
    }

    pub fn is_tcp(&self) -> bool {
        self.protocol == Some(RuleProtocol::Tcp)
    }

    /// Whether it still applies after `first` has matched a request to this host.
    pub fn outranks(&self, first: &Self, host: &Host) -> bool {
        let mut patterns = first.host.iter().flat_map(|hosts| hosts.iter());
        self.over_wildcards && !patterns.any(|pattern| pattern.host().as_ref() == Some(host))
    }

    /// Whether it can let a request or a connection through.
    pub fn can_admit(&self) -> bool {
        self.action != Verdict::Deny && !self.always
    }

    /// Whether it depends on more of a request than its host and port.
    pub fn reads_request(&self) -> bool {
        let mut fields = self.when.iter().flat_map(|when| when.fields());
        self.method.is_some() || self.path.is_some() || fields.any(|field| !is_known_unread(field))
    }

    pub fn reads_marks(&self) -> bool {
        self.when.as_ref().is_some_and(Condition::reads_marks)
    }

    pub fn reads_progress(&self) -> bool {
        self.when.as_ref().is_some_and(Condition::reads_progress)
    }

    /// One with no name is named by its place in the file.
    pub fn complete_name(&mut self, index: usize) {
        if self.name.is_empty() {
            self.name = format!("rule-{}", index + 1);
        }
    }

    pub fn restricts_approval(&self) -> bool {
        self.approvers.is_some() || self.needed_approvers() > 1 || self.exclude_owner
    }

    fn needed_approvers(&self) -> usize {
        self.min_approvers.map_or(1, |least| least.get().into())
    }

    fn has_too_few_approvers(&self) -> bool {
        self.approvers.as_ref().is_some_and(|all| {
            all.len() < self.needed_approvers() && all.iter().all(|one| matches!(one, Member::Named(_)))
        })
    }

    fn tcp_problem(&self) -> Option<&'static str> {
        let has = |ports| self.host.iter().flat_map(|hosts| hosts.iter()).any(|host| host.ports() == ports);
        let is_priced = self.reserve_usd.is_some() || self.price_usd.is_some();
        if !self.is_tcp() {
            None
        } else if self.reads_request() || self.tool.is_some() || self.pin || !self.intercept || is_priced {
            Some(
                "with `protocol = \"tcp\"` only the host and port are seen: give no `method`, `path`, `tool`, `pin`, \
                 `intercept` or price, and no `when` that reads more of a request",
            )
        } else if has(Ports::Default) || (self.can_admit() && (self.host.is_none() || has(Ports::Any))) {
            Some("with `protocol = \"tcp\"`, give each `host` with its port, such as \"db.example.com:5432\"")
        } else if self.can_admit() && self.action == Verdict::Allow {
            self.host.iter().flat_map(|hosts| hosts.iter()).find_map(too_wide_for_tcp)
        } else {
            None
        }
    }

    /// Refuses combinations in which a key would silently do nothing.
    pub fn validate(&self) -> Result<(), &'static str> {
        let loosens = self.internal != Opened::Nothing
            || !self.intercept
            || self.reserve_usd.is_some()
            || self.price_usd.is_some();
        let reads_tool = |when: &Condition| {
            when.reads_shell() || when.fields().iter().any(|f| *f == "args" || f.starts_with("tool."))
        };
        let looks_inside = self.method.is_some() || self.path.is_some() || self.when.is_some();
        if let Some(problem) = self.tcp_problem() {
            Err(problem)
        } else if loosens && (self.always || self.tool.is_some()) {
            Err("`internal`, `intercept`, `reserve_usd` and `price_usd` do not go with `always` or `tool`")
        } else if self.pin && (self.tool.is_some() || !self.intercept) {
            Err(
                "`pin` is for documents that are fetched over HTTP; the tools of MCP servers are always pinned",
            )
        } else if self.always && self.action == Verdict::Allow && self.marks.is_empty() && !self.pin {
            Err("a rule with `always = true` can only tighten, so its action must be \"ask\" or \"deny\"")
        } else if !self.overrides.is_empty() && (self.always || self.action != Verdict::Allow) {
            Err("`overrides` goes only with `action = \"allow\"`, and not with `always`")
        } else if self.tool.is_none() && self.when.as_ref().is_some_and(reads_tool) {
            Err("`when` reads a tool call, but the rule has no `tool`; add `tool = \"*\"` to judge all tools")
        } else if !self.intercept && (looks_inside || self.host.is_none() || self.action != Verdict::Allow) {
            Err("with `intercept = false` only the host is seen: give `host` and `action = \"allow\"`, \
                 and no `method`, `path` or `when`")
        } else if !self.intercept && (self.reserve_usd.is_some() || self.price_usd.is_some()) {
            Err("with `intercept = false` calls cannot be counted, so they cannot be priced")
        } else if self.over_wildcards && self.action == Verdict::Allow {
            Err("`over_wildcards` can only tighten, so the action must be \"ask\" or \"deny\"")
        } else if self.restricts_approval() && self.action != Verdict::Ask {
            Err("`approvers`, `min_approvers` and `exclude_owner` go only with `action = \"ask\"`")
        } else if self.owner_may_approve && (self.exclude_owner || self.action != Verdict::Ask) {
            Err("`owner_may_approve` goes only with `action = \"ask\"`, and not with `exclude_owner`")
        } else if self.has_too_few_approvers() {
            Err("`approvers` names fewer people than must approve")
        } else {
            Ok(())
        }
    }
}

/// Whether a condition can read this field of a connection whose bytes are not read.
pub fn is_known_unread(field: &str) -> bool {
    field.starts_with("run.") || matches!(field, "request.host" | "request.port" | "request.metered")
}

/// The internal addresses that a rule opens.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Opened {
    #[default]
    Nothing,
    Everything,
    Ranges(Vec<IpNet>),
}

impl Opened {
    pub fn contains(&self, ip: IpAddr) -> bool {
        match self {
            Self::Nothing => false,
            Self::Everything => true,
            Self::Ranges(ranges) => ranges.iter().any(|range| range.contains(&ip)),
        }
    }
}

impl<'de> Deserialize<'de> for Opened {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected true, false or a list of ranges such as [\"10.0.0.0/8\"]")]
        enum Typed {
            All(bool),
            Ranges(List<String>),
        }
        let range = |text: &String| {
            let parsed = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
            parsed.map_err(|_| de::Error::custom(format!("{text:?} is not a range such as 10.0.0.0/8")))
        };
        match Typed::deserialize(deserializer)? {
            Typed::All(true) => Ok(Self::Everything),
            Typed::All(false) => Ok(Self::Nothing),
            Typed::Ranges(texts) => texts.iter().map(range).collect::<Result<_, _>>().map(Self::Ranges),
        }
    }
}
