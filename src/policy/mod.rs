//! Rules and verdicts. No I/O: if a rule needs a body or the run's state, the caller is asked to fetch it.

pub mod action;
pub mod form;
pub mod from_record;
pub mod precheck;
mod script;
pub mod tcp;
#[cfg(test)]
mod tests;
pub mod trace;
mod when;

use std::sync::Arc;

use self::action::{Action, ToolCall, ToolSource};
use crate::base::money::Money;
use crate::base::target::Target;
use crate::base::text::shorten;
use crate::config::profile::Profile;
use crate::config::rule::{Opened, Rule};
use crate::config::values::Verdict;
use crate::matcher::pattern::NamePattern;
use crate::matcher::scope::{PathReadings, host_matches, method_matches};

/// Why there is no verdict yet.
#[derive(Debug, PartialEq)]
pub enum Undecided {
    NeedsBody,
    NeedsForm,
    NeedsProgress,
    /// A rule depends on a part of the request that servers read in different ways.
    Ambiguous(String),
}

#[derive(Clone, Debug)]
pub struct Decision {
    pub verdict: Verdict,
    /// The verdict that it would have had, had the run not been observed.
    pub waived: Option<Verdict>,
    /// The rule that gave the verdict; None for the default.
    pub rule: Option<Arc<Rule>>,
    /// Why the rule was applied although its match was uncertain.
    pub doubt: Option<String>,
    pub marks: Vec<String>,
    /// Every rule that asks, since a grant for one does not answer another. None is the default.
    pub asking: Vec<Option<Arc<Rule>>>,
    /// Whether a matching rule pins the reply.
    pub pins: bool,
    /// The highest flat price of any rule that could be the deciding one, under any reading or profile.
    pub price: Option<Money>,
    /// The first rule that matched, in each profile. Only these can open an address or set a price.
    matched: Vec<Option<Arc<Rule>>>,
}

impl Decision {
    pub fn rule_name(&self) -> Option<&str> {
        self.rule.as_deref().map(|rule| rule.name.as_str())
    }

    /// "the rule "x"" or "the default policy".
    pub fn author(&self) -> String {
        let author = Self::name_author(self.rule_name());
        self.doubt.as_ref().map_or(author.clone(), |doubt| format!("{author} ({doubt})"))
    }

    pub fn name_author(rule: Option<&str>) -> String {
        rule.map_or("the default policy".into(), |name| format!("the rule {name:?}"))
    }

    /// Whether every profile's matching rule opens this internal address.
    pub fn opens(&self, ip: std::net::IpAddr) -> bool {
        self.matched.iter().all(|rule| rule.as_ref().is_some_and(|rule| rule.internal.contains(ip)))
    }

    pub fn opens_any(&self) -> bool {
        self.matched.iter().all(|rule| rule.as_ref().is_some_and(|rule| rule.internal != Opened::Nothing))
    }

    /// The highest amount that the matching rules give, if every profile's does.
    pub fn amount(&self, of: impl Fn(&Rule) -> Option<Money>) -> Option<Money> {
        let amounts: Option<Vec<_>> = self.matched.iter().map(|rule| rule.as_deref().and_then(&of)).collect();
        amounts?.into_iter().max()
    }

    /// Whether something admitted under `earlier` may continue: it is not denied now, and not held for a new reason.
    pub fn upholds(&self, earlier: &Self) -> bool {
        let answered = earlier.asking_digests();
        self.verdict != Verdict::Deny && self.asking_digests().iter().all(|rule| answered.contains(rule))
    }

    /// What an approval is tied to. A digest covers the whole rule, with its approvers; the default's is empty.
    pub fn asking_digests(&self) -> Vec<String> {
        self.asking.iter().map(|rule| rule.as_deref().map(Rule::digest).unwrap_or_default()).collect()
    }

    /// Whether it has the same effect as another decision under the same config.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let identity = |rule: &Option<Arc<Rule>>| rule.as_ref().map(Arc::as_ptr);
        let same = |own: &[_], others: &[_]| own.iter().map(identity).eq(others.iter().map(identity));
        (self.verdict, self.waived, self.pins, self.price)
            == (other.verdict, other.waived, other.pins, other.price)
            && self.marks == other.marks
            && same(&self.asking, &other.asking)
            && same(&self.matched, &other.matched)
    }

    /// Converts the decision for an observed run. A deny rule still opens no address and sets no price.
    pub fn waive(&mut self) {
        self.waived = Some(self.verdict).filter(|verdict| *verdict != Verdict::Allow);
        self.verdict = Verdict::Allow;
        self.asking.clear();
        for rule in &mut self.matched {
            rule.take_if(|rule| rule.action == Verdict::Deny);
        }
    }

    pub fn verdict_on_record(&self) -> Verdict {
        self.waived.unwrap_or(self.verdict)
    }

    /// The stricter of two decisions on one request.
    pub fn and(mut self, mut other: Self) -> Self {
        if other.verdict > self.verdict {
            std::mem::swap(&mut self, &mut other);
        }
        self.marks.append(&mut other.marks);
        self.asking.append(&mut other.asking);
        self.pins |= other.pins;
        self.price = self.price.max(other.price);
        self.matched.append(&mut other.matched);
        self
    }

    /// Adds the decision on a tool call that the request carries. It can tighten, but opens and prices nothing.
    pub fn with_tool(self, mut tool: Self) -> Self {
        tool.matched.clear();
        // The more specific rule is named on a tie.
        if tool.rule.is_some() { tool.and(self) } else { self.and(tool) }
    }

    pub fn nothing_allowed() -> Self {
        Self {
            verdict: Verdict::Deny,
            waived: None,
            rule: None,
            doubt: None,
            marks: Vec::new(),
            asking: Vec::new(),
            pins: false,
            price: None,
            matched: vec![None],
        }
    }
}

/// Judges an action under a run's profile and those of all its ancestors. The strictest verdict counts.
pub fn judge(profiles: &[Arc<Profile>], action: &Action<'_>) -> Result<Decision, Undecided> {
    judge_with(profiles, action, |rule, path, ambiguity| matches(rule, action, path, ambiguity))
}

/// `matches` is given a rule, one reading of the path, and why no reading can be trusted, if that is so.
fn judge_with(
    profiles: &[Arc<Profile>],
    action: &Action<'_>,
    matches: impl Fn(&Rule, &str, Option<&str>) -> Result<Match, Undecided>,
) -> Result<Decision, Undecided> {
    let path = PathReadings::of(action.request.path);
    let under_all = |reading: &str| -> Result<Decision, Undecided> {
        let mut strictest: Option<Decision> = None;
        // Any rule with a `path` refuses an ambiguous one, whether it seems to match or not.
        let plain = path.ambiguity.is_none().then_some(reading);
        for profile in profiles {
            let decision =
                judge_under(profile, action, plain, |rule| matches(rule, reading, path.ambiguity))?;
            strictest = Some(match strictest {
                Some(earlier) => earlier.and(decision),
                None => decision,
            });
        }
        Ok(strictest.unwrap_or_else(Decision::nothing_allowed))
    };
    let first = under_all(path.first())?;
    let Some(second) = path.second().map(under_all).transpose()? else { return Ok(first) };
    if first.verdict != second.verdict {
        return Err(Undecided::Ambiguous(
            "its path gets another verdict once `%2F` is read as a slash".into(),
        ));
    }
    Ok(first.and(second))
}

enum Match {
    /// Holds the name of the rule's key that does not match.
    No(&'static str),
    Yes,
    /// It matches, but is for another protocol, or the script is not plain. So it can tighten the verdict but never loosen it.
    Tightens,
    /// The match cannot be determined, for this reason. Such a rule can tighten the verdict but never loosen it.
    Uncertain(String),
}

/// With a `path`, rules for other paths may go untried.
fn judge_under(
    profile: &Profile,
    action: &Action<'_>,
    path: Option<&str>,
    matches: impl Fn(&Rule) -> Result<Match, Undecided>,
) -> Result<Decision, Undecided> {
    let mut first: Option<&Arc<Rule>> = None;
    let mut strictest_other: Option<(&Arc<Rule>, Option<String>)> = None;
    let (mut marks, mut asking, mut pins, mut price) = (Vec::new(), Vec::new(), false, None);
    for rule in profile.rules_near(&action.request.target.host, path, action.tool.is_some()) {
        // The user's rules stand before the presets', so an exception is met before the rule that it overrides.
        let can_decide = first.is_none_or(|first| {
            (rule.always || rule.outranks(first, &action.request.target.host)) && !first.is_exception_to(rule)
        });
        if !can_decide && rule.marks.is_empty() && !rule.pin {
            continue;
        }
        let (may_loosen, doubt) = match matches(rule)? {
            Match::No(_) => continue,
            Match::Yes => (true, None),
            Match::Tightens => (false, None),
            Match::Uncertain(why) => (false, Some(why)),
        };
        marks.extend(rule.marks.iter().cloned());
        pins |= rule.pin;
        price = price.max(rule.price_usd.filter(|_| can_decide));
        asking.extend((can_decide && rule.action == Verdict::Ask).then(|| Some(rule.clone())));
        if first.is_none() && !rule.always && may_loosen {
            first = Some(rule);
        } else if can_decide && strictest_other.as_ref().is_none_or(|(other, _)| rule.action > other.action) {
            strictest_other = Some((rule, doubt));
        }
    }
    let default = default_for(profile, action);
    let verdict = first.map_or(default, |rule| rule.action);
    asking.extend((first.is_none() && default == Verdict::Ask).then_some(None));
    let matched = vec![first.cloned()];
    let stricter =
        strictest_other.filter(|(rule, _)| rule.action >= verdict && rule.action != Verdict::Allow);
    let (verdict, rule, doubt) =
        stricter.map_or((verdict, first, None), |(rule, doubt)| (rule.action, Some(rule), doubt));
    Ok(Decision { verdict, waived: None, rule: rule.cloned(), doubt, marks, asking, pins, price, matched })
}

fn default_for(profile: &Profile, action: &Action<'_>) -> Verdict {
    match action.tool.map(|tool| tool.source) {
        None => profile.default,
        Some(ToolSource::Model) => Verdict::Allow,
        Some(_) => Verdict::Ask,
    }
}

pub fn matches_host(rule: &Rule, target: &Target) -> bool {
    match &rule.host {
        Some(hosts) => host_matches(hosts, target),
        // Allowing a request to another port takes a rule that names it.
        None => {
            rule.action != Verdict::Allow
                || rule.tool.is_some()
                || rule.always
                || matches!(target.port, 80 | 443)
        }
    }
}

/// A member of a toolset goes by its own name, its toolset's, and `TOOLSET.NAME`.
fn matches_tool(patterns: &[NamePattern], tool: &ToolCall) -> Match {
    if patterns.iter().any(|pattern| pattern.matches(&tool.name)) {
        return Match::Yes;
    }
    if let Some(toolset) = &tool.toolset {
        let full_name = tool.full_name();
        // The toolset must be spelt out, or allowing `read_*` would allow all of one that is called `read_write`.
        let names_it = |pattern: &NamePattern| match pattern.text().strip_prefix(toolset.as_str()) {
            Some(rest) => rest.is_empty() || (rest.starts_with('.') && pattern.matches(&full_name)),
            None => false,
        };
        if patterns.iter().any(names_it) {
            return Match::Yes;
        }
        if patterns
            .iter()
            .any(|pattern| pattern.nearly_matches(toolset) || pattern.nearly_matches(&full_name))
        {
            return Match::Uncertain(format!("it may mean the toolset {:?}", shorten(toolset, 200)));
        }
    }
    if patterns.iter().any(|pattern| pattern.nearly_matches(&tool.name)) {
        return Match::Uncertain("the tool's name differs only in letter case or spaces".into());
    }
    Match::No("tool")
}

/// Everything but the rule's `when`.
fn matches_scope(
    rule: &Rule,
    action: &Action<'_>,
    path: &str,
    ambiguity: Option<&str>,
) -> Result<Match, Undecided> {
    if rule.is_tcp() {
        return Ok(Match::No("protocol"));
    }
    let request = &action.request;
    let tightens =
        rule.action != Verdict::Allow || !rule.marks.is_empty() || rule.pin || rule.price_usd.is_some();
    let mut found =
        rule.tool.as_ref().zip(action.tool).map_or(Match::Yes, |(names, tool)| matches_tool(names, tool));
    if matches!(found, Match::No(_)) || (matches!(found, Match::Uncertain(_)) && !tightens) {
        return Ok(Match::No("tool"));
    }
    if !matches_host(rule, request.target) {
        return Ok(Match::No("host"));
    } else if !method_matches(rule.method.as_ref(), request.method) {
        return Ok(Match::No("method"));
    }
    let reads = |field| rule.when.as_ref().is_some_and(|when| when.reads(field));
    if let Some(what) = ambiguity.filter(|_| rule.path.is_some() || reads("request.path")) {
        return Err(Undecided::Ambiguous(format!(
            "its path has {what}, and the rule {:?} depends on the path",
            rule.name
        )));
    }
    if let Some(patterns) = rule.path.as_ref().filter(|all| !all.iter().any(|pattern| pattern.matches(path)))
    {
        if !tightens || !patterns.iter().any(|pattern| pattern.nearly_matches(path)) {
            return Ok(Match::No("path"));
        }
        found = Match::Uncertain("the path differs only in letter case or a closing slash".into());
    }
    Ok(found)
}

fn matches(
    rule: &Rule,
    action: &Action<'_>,
    path: &str,
    ambiguity: Option<&str>,
) -> Result<Match, Undecided> {
    with_condition(rule, action, path, matches_scope(rule, action, path, ambiguity)?)
}

/// `found` is how the rule matches apart from its `when`.
fn with_condition(rule: &Rule, action: &Action<'_>, path: &str, found: Match) -> Result<Match, Undecided> {
    let Some(condition) = rule.when.as_ref().filter(|_| !matches!(found, Match::No(_))) else {
        return Ok(found);
    };
    let (request, reads) = (&action.request, |field| condition.reads(field));
    if reads("request.json") && request.json.is_none() {
        return Err(Undecided::NeedsBody);
    }
    if reads("request.form") && request.form.is_none() {
        return Err(Undecided::NeedsForm);
    }
    if condition.reads_progress() && action.run.progress.is_none() {
        return Err(Undecided::NeedsProgress);
    }
    if let Some(field) = when::repeated_query_field(condition, request.query) {
        return Err(Undecided::Ambiguous(format!(
            "its query repeats {field:?}, on which the rule {:?} depends",
            rule.name
        )));
    }
    if condition.reads_shell() {
        return Ok(script::matches(rule, condition, action, path, found));
    }
    Ok(match when::evaluate(condition, action, path) {
        Ok(true) => found,
        Ok(false) => Match::No("when"),
        Err(why) => Match::Uncertain(format!("its `when` could not be evaluated: {}", shorten(&why, 200))),
    })
}

/// The decision to pass a connection through unread, if every profile says `intercept = false` for it and
/// no earlier rule or safeguard would need to see a request.
pub fn judge_unread(profiles: &[Arc<Profile>], action: &Action<'_>) -> Result<Option<Decision>, Undecided> {
    let target = action.request.target;
    let offers = |profile: &Arc<Profile>| {
        profile
            .rules_near(&target.host, None, false)
            .any(|rule| !rule.intercept && matches_host(rule, target))
    };
    if !profiles.iter().all(offers) {
        return Ok(None);
    }
    let blind = |rule: &Rule| {
        if matches_host(rule, target) && rule.reads_request() {
            return Ok(Match::Uncertain("it needs to see each request".into()));
        }
        matches(rule, action, "", None)
    };
    let decisions: Result<Vec<_>, _> =
        profiles.iter().map(|profile| judge_under(profile, action, None, blind)).collect();
    Ok(decisions?.into_iter().reduce(Decision::and).filter(|decision| {
        let unread = |rule: &Option<Arc<Rule>>| rule.as_ref().is_some_and(|rule| !rule.intercept);
        decision.verdict == Verdict::Allow && decision.matched.iter().all(unread)
    }))
}
