//! Who may approve under a rule, and how many must. No I/O.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Concern, Decider, Scope};
use crate::base::clock::Timestamp;
use crate::config::access::{Member, Person};
use crate::config::rule::Rule;

/// What a rule demands beyond one yes from anybody who may decide.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Quorum {
    pub approvers: Option<Vec<Member>>,
    pub min_approvers: u8,
    pub exclude_owner: bool,
}

/// One person's yes.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Vote {
    #[serde(flatten)]
    pub decider: Decider,
    pub scope: Scope,
    pub at: Timestamp,
    /// Indexes into the approval's concerns: those that this vote counts toward.
    pub counts_for: Vec<usize>,
}

impl Quorum {
    pub fn of(rule: &Rule) -> Option<Self> {
        rule.restricts_approval().then(|| Self {
            approvers: rule.approvers.as_deref().map(<[Member]>::to_vec),
            min_approvers: rule.min_approvers.map_or(1, u8::from),
            exclude_owner: rule.exclude_owner,
        })
    }

    /// Such as "two people among group:sre, other than the run's owner".
    pub fn describe(&self) -> String {
        let mut text = match self.min_approvers {
            1 => "one person".to_owned(),
            2 => "two people".to_owned(),
            many => format!("{many} people"),
        };
        if let Some(members) = &self.approvers {
            text +=
                &format!(" among {}", members.iter().map(Member::to_string).collect::<Vec<_>>().join(", "));
        }
        text + if self.exclude_owner { ", other than the run's owner" } else { "" }
    }

    fn takes(&self, person: &Person, owner: &str) -> bool {
        self.approvers.as_ref().is_none_or(|members| person.is_among(members))
            && !(self.exclude_owner && person.name.as_str().eq_ignore_ascii_case(owner))
    }
}

fn quorums(concerns: &[Concern]) -> impl Iterator<Item = (usize, &Concern, &Quorum)> {
    concerns
        .iter()
        .enumerate()
        .filter_map(|(place, concern)| Some((place, concern, concern.quorum.as_ref()?)))
}

pub fn is_needed(concerns: &[Concern]) -> bool {
    quorums(concerns).next().is_some()
}

/// The concerns that this person's yes counts toward, or why it counts toward none.
pub fn counts_toward(
    concerns: &[Concern],
    votes: &[Vote],
    person: Option<&Person>,
    owner: &str,
) -> Result<Vec<usize>, String> {
    let demands = || {
        let each = quorums(concerns)
            .map(|(_, concern, quorum)| format!("the rule {:?} needs {}", concern.rule, quorum.describe()));
        each.collect::<Vec<_>>().join("; ")
    };
    let Some(person) = person else {
        return Err(format!(
            "{}, and your name is not proved. Use a token of your own, a sign-in with OIDC, or a Slack account \
             in `approvals.slack.names`",
            demands()
        ));
    };
    let name = person.name.as_str();
    if votes.iter().any(|vote| vote.decider.by.eq_ignore_ascii_case(name)) {
        return Err(format!("{name} has already approved this, and {}", demands()));
    }
    let counted: Vec<_> = quorums(concerns)
        .filter(|(.., quorum)| quorum.takes(person, owner))
        .map(|(place, ..)| place)
        .collect();
    if counted.is_empty() { Err(format!("{name} cannot approve this: {}", demands())) } else { Ok(counted) }
}

/// None while a rule lacks votes. It is for the rest of the run only if enough people said so.
pub fn agreed(concerns: &[Concern], votes: &[Vote]) -> Option<Scope> {
    [Scope::Run, Scope::Once].into_iter().find(|&scope| {
        quorums(concerns).all(|(place, _, quorum)| {
            let counts =
                |vote: &&Vote| vote.counts_for.contains(&place) && [scope, Scope::Run].contains(&vote.scope);
            votes.iter().filter(counts).count() >= quorum.min_approvers.into()
        })
    })
}

pub fn names(votes: &[Vote]) -> String {
    votes.iter().map(|vote| vote.decider.by.as_str()).collect::<Vec<_>>().join(" and ")
}
