//! The writes of this process, in one lane for each lock.
//!
//! A lane has one transaction under way at a time. So its writes keep their order, and a busy or blocked run takes
//! one connection however much it sends. Calls that wait in a lane together share a round trip.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::Cluster;
use super::commit::NotCommitted;
use super::session::{Cause, Failure};
use super::statement::Call;
use super::steps::Steps;
use crate::base::crypto::new_id;
use crate::store::job::{Job, Next};
use crate::store::{Lock, RETRY_AFTER, Result};

/// A batch holds its accounts' locks until it commits, and other runs may need those.
const MAX_BATCH: usize = 16;

struct Lane {
    cluster: Arc<Cluster>,
    lock: Lock,
    jobs: VecDeque<Box<dyn Job>>,
}

/// Jobs in their order, each with whether it has one of the calls.
#[derive(Default)]
struct Batch {
    jobs: Vec<(Box<dyn Job>, bool)>,
    calls: Vec<Call>,
}

impl Cluster {
    pub(super) fn submit(self: &Arc<Self>, lock: Lock, job: Box<dyn Job>) {
        let lock = if lock == Lock::Nothing { Lock::Named(new_id("write")) } else { lock };
        let mut lanes = self.lanes.lock();
        match lanes.entry(lock.clone()) {
            Entry::Occupied(mut arrivals) => arrivals.get_mut().push(job),
            Entry::Vacant(arrivals) => {
                arrivals.insert(Vec::new());
                drop(lanes);
                self.runtime.spawn(Lane { cluster: self.clone(), lock, jobs: [job].into() }.serve());
            }
        }
    }
}

impl Lane {
    async fn serve(mut self) {
        while self.take_arrivals() {
            if let Some(error) = self.cluster.shared.health.failure() {
                self.jobs = self.jobs.drain(..).filter_map(|job| job.interrupt(&error)).collect();
                if !self.jobs.is_empty() {
                    tokio::time::sleep(RETRY_AFTER).await;
                }
                continue;
            }
            match self.next_batch() {
                (_, Some(job)) => self.run_steps(job).await,
                (batch, None) => self.run_calls(batch).await,
            }
        }
    }

    /// Closes the lane, and returns false, if there is nothing left to do.
    fn take_arrivals(&mut self) -> bool {
        let mut lanes = self.cluster.lanes.lock();
        self.jobs.extend(lanes.get_mut(&self.lock).map(std::mem::take).unwrap_or_default());
        if self.jobs.is_empty() {
            lanes.remove(&self.lock);
        }
        !self.jobs.is_empty()
    }

    /// The calls at the front of the lane, or else the one job there that is no call.
    fn next_batch(&mut self) -> (Batch, Option<Box<dyn Job>>) {
        let mut batch = Batch::default();
        while batch.calls.len() < MAX_BATCH
            && let Some(job) = self.jobs.pop_front()
        {
            if job.is_empty() && batch.calls.is_empty() {
                self.finish(job, Ok(()));
                continue;
            } else if job.is_empty() {
                batch.jobs.push((job, false));
                continue;
            }
            match job.call(&self.cluster.shared.key, &self.cluster.shared.presence.id) {
                Ok(Some(call)) => {
                    batch.calls.push(call);
                    batch.jobs.push((job, true));
                }
                Ok(None) if batch.calls.is_empty() => return (batch, Some(job)),
                Ok(None) => {
                    self.jobs.push_front(job);
                    break;
                }
                Err(error) => self.finish(job, Err(error)),
            }
        }
        (batch, None)
    }

    /// The functions take their own locks.
    async fn run_calls(&mut self, Batch { jobs, calls }: Batch) {
        if calls.is_empty() {
            return;
        }
        match self.cluster.commit(self.cluster.begin(&self.cluster.for_calls), Vec::new(), &calls).await {
            Ok(answers) => self.hand_out(jobs, answers).await,
            Err(NotCommitted { failure: Failure { cause: Cause::Statement, error }, call: Some(failed) }) => {
                // The others were rolled back with it, and go again.
                let mut with_call = jobs.iter().enumerate().filter(|(_, (_, has_call))| *has_call);
                let failed = with_call.nth(failed).map(|(index, _)| index);
                for (index, (job, _)) in jobs.into_iter().enumerate().rev() {
                    if Some(index) == failed {
                        self.finish(job, Err(error.clone()));
                    } else {
                        self.jobs.push_front(job);
                    }
                }
            }
            Err(NotCommitted { failure, .. }) => {
                jobs.into_iter().rev().for_each(|(job, _)| self.interrupt(job, &failure));
            }
        }
    }

    async fn hand_out(&mut self, jobs: Vec<(Box<dyn Job>, bool)>, answers: Vec<Value>) {
        let mut answers = answers.into_iter();
        for (mut job, has_call) in jobs {
            let is_done =
                if has_call { job.take_answer(answers.next().unwrap_or_default()) } else { Ok(true) };
            match is_done {
                Ok(false) => self.run_steps(job).await,
                outcome => self.finish(job, outcome.map(drop)),
            }
        }
    }

    async fn run_steps(&mut self, mut job: Box<dyn Job>) {
        let (cluster, lock) = (self.cluster.clone(), self.lock.clone());
        let _turn = cluster.writes_in_steps.acquire().await;
        let mut session = cluster.begin(&cluster.for_calls);
        if let Err(failure) = session.connect().await {
            return self.interrupt(job, &failure);
        }
        let shared = cluster.shared.clone();
        let running = Steps::new(session, CancellationToken::new()).run(move |database| {
            let mut tx = shared.tx(database);
            let outcome = tx.lock(&lock).and_then(|()| job.run(&mut tx));
            (job, outcome.map(|()| tx.entries))
        });
        let Ok((Steps { session, has_signalled, .. }, (job, outcome))) = running.await else { return };
        let failure = match (session.failure.clone(), outcome) {
            (Some(failure), _) => failure,
            // Its caller has gone while it waited for its lock.
            (None, Ok(_)) if job.is_empty() => return session.roll_back().await,
            (None, Ok(entries)) => {
                let mut receipt = Call::nothing();
                receipt.signals = has_signalled;
                match cluster.commit(session, entries, &[receipt]).await {
                    Ok(_) => return self.finish(job, Ok(())),
                    Err(NotCommitted { failure, .. }) => failure,
                }
            }
            (None, Err(error)) => {
                session.roll_back().await;
                Failure { cause: Cause::Statement, error }
            }
        };
        match failure.cause {
            Cause::Statement => self.finish(job, Err(failure.error)),
            _ => self.interrupt(job, &failure),
        }
    }

    fn finish(&self, job: Box<dyn Job>, outcome: Result<()>) {
        match job.finish(outcome) {
            Next::Nothing => {}
            Next::Log(entry) => self.cluster.shared.backlog.push(entry),
            Next::Retry(job, wait) => {
                let (cluster, lock) = (self.cluster.clone(), self.lock.clone());
                tokio::spawn(async move {
                    tokio::time::sleep(wait).await;
                    cluster.submit(lock, job);
                });
            }
        }
    }

    /// The store is marked as failing before the caller hears, so that its next request is refused too.
    fn interrupt(&mut self, job: Box<dyn Job>, failure: &Failure) {
        self.cluster.fail(failure);
        job.interrupt(&failure.error).into_iter().for_each(|job| self.jobs.push_front(job));
    }
}
