//! Ending all that one person has at a gateway.

use futures_util::future::try_join_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::tokens;
use crate::approval::grant;
use crate::audit::{Kind, Record};
use crate::base::text::count;
use crate::config::access::Name;
use crate::lifecycle;
use crate::run::EndReason;
use crate::store::tables::{self, sessions};
use crate::store::{Lock, Result, Store, StoreError, Tx};

/// A request that was under way can make a token or a run after its credential has ended, so rounds go on until one
/// finds nothing.
const MAX_ROUNDS: usize = 10;

/// What was ended.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Offboarded {
    pub tokens: Vec<String>,
    /// Browser sessions and sign-in links, beside those that end with a token.
    pub sessions: usize,
    pub runs: Vec<String>,
    pub grants: Vec<String>,
}

impl Offboarded {
    pub fn total(&self) -> usize {
        self.tokens.len() + self.sessions + self.runs.len() + self.grants.len()
    }

    pub fn summary(&self) -> String {
        let counts = [
            (self.tokens.len(), "token"),
            (self.sessions, "session"),
            (self.runs.len(), "run"),
            (self.grants.len(), "grant"),
        ];
        counts.map(|(number, what)| count(number as u64, what)).join(", ")
    }
}

pub async fn offboard(store: &Store, name: &Name, by: &str) -> Result<Offboarded> {
    let mut ended = Offboarded::default();
    for _ in 0..MAX_ROUNDS {
        let before = ended.total();
        end_some(store, name.as_str(), by, &mut ended).await?;
        if ended.total() == before {
            let message = Some(format!("{}: {}", name.as_str(), ended.summary()));
            let record = Record { message, approver: Some(by.to_owned()), ..Record::new(Kind::Offboarded) };
            let logging = store.write(Lock::Nothing, |tx| {
                tx.log(record.entry([].into()));
                Ok(())
            });
            return logging.await.map(|()| ended);
        }
    }
    Err(StoreError::new("that name keeps getting tokens or runs; take it out of `[access]` first"))
}

/// Credentials go first, so that they can start nothing more.
async fn end_some(store: &Store, name: &str, by: &str, ended: &mut Offboarded) -> Result<()> {
    let who = name.to_owned();
    ended.sessions += store.write(sessions::lock(), move |tx| tx.remove_passes_of(&who)).await?;
    let (who, signed) = (name.to_owned(), by.to_owned());
    ended
        .tokens
        .extend(store.write(tables::tokens::lock(), move |tx| revoke_tokens(tx, &who, &signed)).await?);

    let who = name.to_owned();
    let (runs, grants) =
        store.browse(move |tx| Ok((tx.active_runs_of(&who)?, tx.grants(Some(&who))?))).await?;
    let stopping = runs.iter().cloned().map(|run| {
        let by = by.to_owned();
        store.write(Lock::run(&run), move |tx| lifecycle::end(tx, &run, EndReason::Stopped, Some(&by)))
    });
    try_join_all(stopping).await?;
    ended.runs.extend(runs);
    for grant in grants {
        ended.grants.extend(grant::revoke(store, grant.id, by.to_owned()).await?.map(|grant| grant.id));
    }
    Ok(())
}

fn revoke_tokens(tx: &mut Tx<'_>, name: &str, by: &str) -> Result<Vec<String>> {
    let ids = tx.active_tokens(name)?;
    ids.iter().try_for_each(|id| tokens::revoke(tx, id, by).map(drop))?;
    Ok(ids)
}
