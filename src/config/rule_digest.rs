//! The key under which grants and pending approvals name a rule.
//!
//! Stores hold only the hash, which no migration can recompute. So the text that is hashed is a stored format: it is
//! spelled out here, and must stay the same for every rule that a released version accepts.

use super::access::Member;
use super::rule::{Opened, Rule, RuleProtocol};
use super::values::{List, Verdict};
use crate::base::crypto::hash;
use crate::base::money::Money;
use crate::matcher::pattern::{HostPattern, Ports};

impl Rule {
    /// The same for two rules only if they have one name and say the same.
    pub fn digest(&self) -> String {
        hex::encode(&hash([self.canonical_text().as_bytes()])[..8])
    }

    fn canonical_text(&self) -> String {
        // No `..`, so that a new field cannot be forgotten. Append it, and only when it is not at its default.
        let Self {
            name,
            action,
            host,
            protocol,
            method,
            path,
            tool,
            when,
            always,
            overrides,
            marks,
            internal,
            intercept,
            pin,
            reserve_usd,
            price_usd,
            approvers,
            min_approvers,
            exclude_owner,
            over_wildcards,
            owner_may_approve,
        } = self;
        let mut fields = vec![
            ("name", quoted(name)),
            ("action", verdict(*action).into()),
            ("host", optional_list(host, host_pattern)),
            ("method", optional_list(method, |method| format!("MethodName({})", method.0))),
            ("path", optional_list(path, |path| cased_pattern("PathPattern", path.text()))),
            ("tool", optional_list(tool, |tool| cased_pattern("NamePattern", tool.text()))),
            ("when", optional(when.as_ref().map(|when| quoted(when.source())))),
            ("always", always.to_string()),
            ("marks", list(marks, |mark| quoted(mark))),
            ("internal", opened(internal)),
            ("intercept", intercept.to_string()),
            ("pin", pin.to_string()),
            ("reserve_usd", optional(reserve_usd.map(money))),
            ("price_usd", optional(price_usd.map(money))),
            ("approvers", optional_list(approvers, member)),
            ("min_approvers", optional(min_approvers.map(|least| least.to_string()))),
            ("exclude_owner", exclude_owner.to_string()),
        ];
        fields.extend(over_wildcards.then(|| ("over_wildcards", "true".into())));
        fields.extend(protocol.map(|protocol| match protocol {
            RuleProtocol::Http => ("protocol", "Http".into()),
            RuleProtocol::Tcp => ("protocol", "Tcp".into()),
        }));
        fields.extend((!overrides.is_empty()).then(|| ("overrides", list(overrides, |name| quoted(name)))));
        fields.extend(owner_may_approve.then(|| ("owner_may_approve", "true".into())));
        format!("Rule {{ {} }}", joined(&fields, |(name, value)| format!("{name}: {value}")))
    }
}

fn verdict(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Allow => "Allow",
        Verdict::Ask => "Ask",
        Verdict::Deny => "Deny",
    }
}

fn host_pattern(pattern: &HostPattern) -> String {
    let ports = match pattern.ports() {
        Ports::Default => "Default".into(),
        Ports::Only(port) => format!("Only({port})"),
        Ports::Any => "Any".into(),
    };
    format!("HostPattern {{ glob: {}, ports: {ports} }}", quoted(pattern.glob()))
}

fn cased_pattern(kind: &str, text: &str) -> String {
    format!("{kind} {{ exact: {}, lower_case: {} }}", quoted(text), quoted(&text.to_lowercase()))
}

fn opened(opened: &Opened) -> String {
    match opened {
        Opened::Nothing => "Nothing".into(),
        Opened::Everything => "Everything".into(),
        Opened::Ranges(ranges) => format!("Ranges([{}])", joined(ranges, ToString::to_string)),
    }
}

fn money(amount: Money) -> String {
    format!("Money({})", amount.nanos())
}

fn member(member: &Member) -> String {
    match member {
        Member::Named(name) => format!("Named(Name({}))", quoted(name.as_str())),
        Member::Domain(domain) => format!("Domain({})", quoted(domain)),
        Member::Group(group) => format!("Group({})", quoted(group)),
    }
}

/// As a Rust string literal.
fn quoted(text: &str) -> String {
    format!("{text:?}")
}

fn optional(value: Option<String>) -> String {
    value.map_or_else(|| "None".into(), |value| format!("Some({value})"))
}

fn optional_list<T>(items: &Option<List<T>>, write: impl Fn(&T) -> String) -> String {
    optional(items.as_ref().map(|items| list(items, write)))
}

fn list<T>(items: &[T], write: impl Fn(&T) -> String) -> String {
    format!("List([{}])", joined(items, write))
}

fn joined<T>(items: &[T], write: impl Fn(&T) -> String) -> String {
    items.iter().map(write).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digests_are_those_of_the_first_release() {
        let digests = [
            "action = 'ask'",
            "action = 'deny'\nhost = []\ninternal = true\nintercept = false\npin = true",
            r#"name = "Bob's \"café\"\t\\"
               action = 'ask'
               host = ['*.Example.com', 'a-*.test:8080', '[::1]:*']
               method = ['get', '*']
               path = ['/Repos/**', '/a%20b']
               tool = 'Send_*'
               when = "request.method == 'GET'"
               always = true
               marks = ['a', 'b']
               internal = ['10.0.0.0/8', '::1']
               reserve_usd = 1.5
               price_usd = 0.001
               approvers = ['Kim@example.com', '*@example.com', 'group:sre']
               min_approvers = 2
               exclude_owner = true"#,
            "action = 'allow'\nhost = 'api.test'",
        ]
        .map(|text| toml::from_str::<Rule>(text).unwrap())
        .map(|rule| rule.digest());
        assert_eq!(digests, ["c16555d7eeb23cfe", "6e1fde60f04157c9", "e682f8c1332049ef", "ca74e5b1ce3da0e9"]);
    }
}
