//! Refresh tokens that work only once. The newest is sealed in the store, and one process at a time uses it:
//! a server that sees an old one again may revoke them all.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};

use super::oauth::TokenRequest;
use crate::base::clock::Timestamp;
use crate::base::crypto::hash;
use crate::config::secret::Client;
use crate::credential::broker::{Fetcher, TIMEOUT};
use crate::credential::cache::Lease;
use crate::credential::keyring::Secret;
use crate::store::{self, Lock, Tx};

/// How long one process may hold the refresh token: longer than the call and the commit after it. After that, it is
/// taken to have died.
const REFRESH_LEASE: Duration = TIMEOUT.saturating_mul(2);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Serialize, Deserialize)]
struct Chain {
    refresh_token: String,
    /// By purpose, with their expiry. Processes share them, since on some servers a refresh ends the last one.
    access_tokens: BTreeMap<String, (String, Timestamp)>,
}

/// `first` is the configured refresh token. Another in its place starts a new chain.
pub async fn access_token(
    fetcher: &Fetcher,
    client: &Client,
    request: TokenRequest,
    first: &Secret,
) -> Result<Lease<Secret>> {
    let (broker, purpose) = (&fetcher.broker, request.purpose());
    let server = client.token_url.target.to_string();
    let id = hex::encode(hash([&server, &client.id, first.expose_secret()].map(str::as_bytes)));
    let _shutdown_guard = broker.shutdown_guard();
    let turn = tokio::time::timeout(REFRESH_LEASE + TIMEOUT, wait_for_turn(fetcher, &id, first)).await;
    let mut chain = turn.ok().context("other processes kept the refresh token in use")??;

    let renewed = async {
        broker.keyring.remember(&chain.refresh_token)?;
        chain.access_tokens.retain(|_, (_, expiry)| !expiry.has_passed());
        // Skip a token that this process has already had: it is about to expire, or was rejected.
        if let Some(shared) =
            chain.access_tokens.get(&purpose).filter(|(token, _)| !broker.keyring.knows(token))
        {
            return Ok(shared.clone());
        }
        let request = request.with("grant_type", "refresh_token").with("refresh_token", &chain.refresh_token);
        let tokens = request.send(fetcher).await?;
        if let Some(rotated) = tokens.text("refresh_token") {
            rotated.clone_into(&mut chain.refresh_token);
            broker.keyring.remember(rotated)?;
        }
        let token = tokens.remember_access(fetcher)?;
        let access = (token.expose_secret().to_owned(), Timestamp::now().after(tokens.life(fetcher)));
        chain.access_tokens.insert(purpose, access.clone());
        anyhow::Ok(access)
    }
    .await;

    let lock = Lock::named(&id);
    broker.store.persist(lock.clone(), move |tx| save(tx, &id, &chain, Timestamp::default()));
    broker.store.flush_under(lock).await?;
    let (token, expiry) = renewed?;
    Ok(Lease::until(broker.keyring.remember(&token)?, expiry))
}

async fn wait_for_turn(fetcher: &Fetcher, id: &str, first: &Secret) -> Result<Chain> {
    loop {
        let (id, first) = (id.to_owned(), first.clone());
        if let Some(chain) =
            fetcher.broker.store.write(Lock::named(&id), move |tx| take_turn(tx, &id, &first)).await?
        {
            return Ok(chain);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn take_turn(tx: &mut Tx<'_>, id: &str, first: &Secret) -> store::Result<Option<Chain>> {
    let chain = match tx.refresh_chain(id)? {
        Some((_, busy_until)) if !busy_until.has_passed() => return Ok(None),
        Some((json, _)) => serde_json::from_slice(&json)?,
        None => Chain { refresh_token: first.expose_secret().to_owned(), access_tokens: BTreeMap::new() },
    };
    save(tx, id, &chain, Timestamp::now().after(REFRESH_LEASE)).map(|()| Some(chain))
}

fn save(tx: &mut Tx<'_>, id: &str, chain: &Chain, busy_until: Timestamp) -> store::Result<()> {
    tx.set_refresh_chain(id, &serde_json::to_vec(chain)?, busy_until)
}
