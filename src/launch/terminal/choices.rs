//! The answers that a question offers, and the words that give them.

use super::layout::wrap;
use crate::approval::{Approval, Scope, card};

pub const ADVICE: &str = "Type one of the letters, then Enter.";
pub const REASON_PROMPT: &str = "Reason, for the agent to read (optional): ";

#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    Approve(Scope),
    Deny,
    Skip,
}

/// Each with its word, whose first letter is enough, and its description.
pub struct Choices(Vec<(Choice, &'static str, String)>);

impl Choices {
    pub fn of(approval: &Approval) -> Self {
        let once = if approval.question.concerns.is_empty() { "approve" } else { "approve once" };
        let mut all = vec![(Choice::Approve(Scope::Once), "yes", once.to_owned())];
        if let Some(covered) = card::covered(approval) {
            let label = format!("approve for the rest of the run: {covered}");
            all.push((Choice::Approve(Scope::Run), "run", label));
            if approval.question.offers_always {
                let label = "approve the same always, in this project".to_owned();
                all.push((Choice::Approve(Scope::Always), "always", label));
            }
        }
        all.push((Choice::Deny, "no", "deny, with a reason".into()));
        all.push((Choice::Skip, "skip", "skip for now".into()));
        Self(all)
    }

    pub fn rows(&self, columns: usize) -> Vec<String> {
        self.0
            .iter()
            .flat_map(|(_, word, label)| wrap(&format!("  {}  ", &word[..1]), label, columns))
            .collect()
    }

    pub fn prompt(&self) -> String {
        let letters: Vec<_> = self.0.iter().map(|(_, word, _)| &word[..1]).collect();
        format!("Approve? [{}] ", letters.join("/"))
    }

    pub fn named(&self, line: &str) -> Option<Choice> {
        let line = line.trim().to_lowercase();
        self.0.iter().find(|(_, word, _)| line == *word || line == word[..1]).map(|(choice, ..)| *choice)
    }
}
