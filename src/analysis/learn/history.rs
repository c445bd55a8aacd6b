//! The calls of a run and its descendants, in the order of the log, a page at a time.

use std::collections::VecDeque;

use anyhow::Result;

use super::seen::Seen;
use crate::audit::query::{Filter, MAX_PAGE, Stored};
use crate::control::Control;
use crate::run::status::RunStatus;

/// However many runs share [`MAX_PAGE`].
const MIN_PAGE: u32 = 20;

pub struct History<'a> {
    control: &'a Control,
    run: RunStatus,
    members: Vec<Member>,
}

struct Member {
    id: String,
    /// Its own, then its ancestors'.
    profiles: Vec<String>,
    page: VecDeque<Stored>,
    after: Option<i64>,
    is_read: bool,
}

impl Member {
    fn new(id: String, profiles: Vec<String>) -> Self {
        Self { id, profiles, page: VecDeque::new(), after: None, is_read: false }
    }
}

impl<'a> History<'a> {
    pub async fn of(control: &'a Control, id: &str) -> Result<Self> {
        let run = control.run(id).await?;
        let (mut profiles, mut parent) = (vec![run.profile.clone()], run.parent.clone());
        while let Some(id) = parent.filter(|_| profiles.len() <= crate::run::create::MAX_DEPTH) {
            let ancestor = control.run(&id).await?;
            profiles.push(ancestor.profile);
            parent = ancestor.parent;
        }
        let mut history = Self { control, members: vec![Member::new(run.id.clone(), profiles)], run };
        history.find_descendants().await?;
        Ok(history)
    }

    pub fn run(&self) -> &RunStatus {
        &self.run
    }

    /// A child starts after its parent, so one pass over the starts finds every generation.
    async fn find_descendants(&mut self) -> Result<()> {
        let first = Filter { run: Some(self.run.id.clone()), limit: Some(1), ..Filter::default() };
        let mut after = self.control.audit(first).await?.first().map(|record| record.seq);
        while after.is_some() {
            let starts = Filter { search: Some(", child of ".into()), after, ..Filter::default() };
            let page = self.control.audit(starts).await?;
            // A short page is the last. On a busy log, an empty one may never come.
            after = page.last().filter(|_| page.len() == MAX_PAGE as usize).map(|record| record.seq);
            for Stored { run, record, .. } in &page {
                let is_new = |id: &&String| self.members.iter().all(|member| member.id != **id);
                let names_a_member = self.members.iter().any(|member| record.contains(&member.id));
                let Some(id) = run.as_ref().filter(is_new).filter(|_| names_a_member) else { continue };
                // A record's text could be forged, so the run's own row decides whether it is a child.
                let child = self.control.run(id).await?;
                if let Some(parent) = self.members.iter().find(|one| Some(&one.id) == child.parent.as_ref()) {
                    let profiles = [&[child.profile], &parent.profiles[..]].concat();
                    self.members.push(Member::new(child.id, profiles));
                }
            }
        }
        Ok(())
    }

    /// The next call that a policy judged.
    pub(super) async fn next(&mut self) -> Result<Option<Seen>> {
        let limit = Some((MAX_PAGE / self.members.len().max(1) as u32).max(MIN_PAGE));
        loop {
            for member in self.members.iter_mut().filter(|member| member.page.is_empty() && !member.is_read) {
                let (run, after) = (Some(member.id.clone()), member.after);
                member.page =
                    self.control.audit(Filter { run, after, limit, ..Filter::default() }).await?.into();
                member.after = member.page.back().map(|record| record.seq);
                member.is_read = Some(member.page.len() as u32) < limit;
            }
            let earliest =
                self.members.iter_mut().filter_map(|member| Some((member.page.front()?.seq, member)));
            let Some((_, member)) = earliest.min_by_key(|(seq, _)| *seq) else { return Ok(None) };
            if let Some(seen) =
                member.page.pop_front().and_then(|next| Seen::of(next.parsed(), &member.profiles))
            {
                return Ok(Some(seen));
            }
        }
    }
}
