//! What a record can be found by.

use std::net::IpAddr;

use crate::audit::query::{ANY_REASON, Filter};
use crate::audit::{Kind, Record, name_of};
use crate::base::crypto::hash;
use crate::base::target::{Host, Target, split_port};

/// A field and its value.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Term(&'static str, String);

impl Term {
    fn exact(field: &'static str, value: &str) -> Self {
        Self(field, value.to_owned())
    }

    fn in_any_case(field: &'static str, value: &str) -> Self {
        Self(field, value.to_lowercase())
    }

    /// A hash, since a value may be longer than PostgreSQL can index.
    pub fn key(&self) -> Vec<u8> {
        hash([self.0.as_bytes(), self.1.as_bytes()])[..16].to_vec()
    }
}

/// Apart from its run's and its owner's.
pub fn of_record(record: &Record) -> Vec<Term> {
    let mut terms = Vec::with_capacity(8);
    terms.extend((record.v != 0).then(|| Term("kind", name_of(&record.kind))));
    terms.extend(record.verdict.iter().map(|verdict| Term::in_any_case("verdict", verdict)));
    if let Some(reason) = &record.reason {
        terms.extend([reason, ANY_REASON].map(|reason| Term::in_any_case("reason", reason)));
    }
    if let Some(target) = target_of(record) {
        terms.extend([target.host.to_string(), target.host_and_port()].map(|host| Term("host", host)));
    }
    for tool in &record.tools {
        terms.push(Term::in_any_case("tool", &tool.name));
        terms.extend(
            tool.toolset.iter().map(|set| Term::in_any_case("tool", &format!("{set}.{}", tool.name))),
        );
    }
    if let Some(names) = &record.approver {
        // Several people may have approved together.
        terms.extend(
            names.split(" and ").chain([names.as_str()]).map(|name| Term::in_any_case("approver", name)),
        );
    }
    terms
}

/// A quick look at all that [`of_record`] reads. It may miss that two records have the same terms.
pub fn are_same(one: &Record, other: &Record) -> bool {
    fn facts(record: &Record) -> impl PartialEq {
        let Record { v, kind, verdict, reason, approver, .. } = record;
        (v, kind, verdict, reason, approver, origin_of(record))
    }
    one.tools.is_empty() && other.tools.is_empty() && facts(one) == facts(other)
}

/// Those that a record must have, apart from its run's.
pub fn of_fields(filter: &Filter) -> Vec<Term> {
    let Filter { kind, tool, verdict, reason, approver, .. } = filter;
    let fields =
        [("kind", kind), ("tool", tool), ("verdict", verdict), ("reason", reason), ("approver", approver)];
    let terms =
        fields.into_iter().filter_map(|(field, value)| Some(Term::in_any_case(field, value.as_ref()?)));
    terms.chain(filter.host.iter().map(|host| Term("host", canonical_host(host)))).collect()
}

pub fn of_run(run: &str) -> Term {
    Term::exact("run", run)
}

pub fn of_owner(owner: &str) -> Term {
    Term::exact("owner", owner)
}

fn target_of(record: &Record) -> Option<Target> {
    let (scheme, authority) = origin_of(record)?;
    Target::parse(authority, matches!(scheme, "https" | "wss")).ok()
}

/// The scheme and the authority. Only from where Tollgate itself puts a URL, and never from one among a tool's arguments.
fn origin_of(record: &Record) -> Option<(&str, &str)> {
    let url = match (record.kind, &record.reply_to, record.action.as_deref()) {
        (_, Some(request), _) => request.split_once(' ')?.1,
        (Kind::Request | Kind::Sent | Kind::Settled | Kind::Marked, _, action) => action?.split_once(' ')?.1,
        (_, _, summary) => summary?.strip_prefix("Send ")?.split_once(' ')?.1.strip_prefix("to ")?,
    };
    let (scheme, rest) = url.split_once(':').filter(|(scheme, _)| !scheme.contains(' '))?;
    Some((scheme, authority(rest.strip_prefix("//")?)))
}

fn authority(after_scheme: &str) -> &str {
    after_scheme.split(['/', '?', '#', ' ']).next().unwrap_or_default()
}

/// A host as somebody typed or pasted it.
fn canonical_host(typed: &str) -> String {
    let typed = authority(typed.split_once("://").map_or(typed, |(_, rest)| rest));
    if let Ok(ip) = typed.parse::<IpAddr>() {
        return Host::from(ip).to_string();
    }
    match (Target::parse(typed, true), split_port(typed).1) {
        (Ok(target), Some(_)) => target.host_and_port(),
        (Ok(target), None) => target.host.to_string(),
        (Err(_), _) => typed.to_owned(),
    }
}
