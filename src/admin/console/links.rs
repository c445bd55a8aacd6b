//! Links into the console.

use std::net::SocketAddr;

use anyhow::Result;

use crate::admin::auth::caller::Holder;
use crate::admin::auth::session::BrowserCredential;
use crate::base::clock::Timestamp;
use crate::base::crypto::random_text;
use crate::base::target::Target;
use crate::config::file::Admin;
use crate::control::{approval_url, reachable};
use crate::store::Store;
use crate::store::tables::sessions::{self, Console};

/// The realm that all replicas of `serve` share.
const SERVE: &str = "serve";

#[derive(Clone)]
pub struct Links {
    store: Store,
    base: String,
    /// Under `run`, `admin.public_url` leads to another process, which would not take this one's codes.
    sign_in_base: String,
    pub(in crate::admin) realm: String,
}

impl Links {
    /// For the console that this process serves on `listen`. It is noted in the store for `tollgate console`.
    pub(in crate::admin) async fn announce(
        store: &Store,
        config: &Admin,
        listen: SocketAddr,
        attached: bool,
    ) -> Result<Self> {
        let own = Target { tls: config.tls.is_some() && !attached, ..reachable(listen) }.to_string();
        let base = config.public_url.as_ref().map_or_else(|| own.clone(), |url| url.target.to_string());
        let (sign_in_base, realm) = if attached { (own, store.process()) } else { (base.clone(), SERVE) };
        let links = Self { store: store.clone(), base, sign_in_base, realm: realm.to_owned() };
        let (url, realm) = (links.sign_in_base.clone(), links.realm.clone());
        let console =
            Console { process: store.process().to_owned(), url, realm, started_at: Timestamp::now() };
        store.write(sessions::lock(), move |tx| tx.add_console(&console)).await?;
        Ok(links)
    }

    /// For a console that another process serves from this store: that of `serve`, else of the newest `run`.
    pub async fn find(store: &Store) -> Result<Option<Self>> {
        let Some(Console { url: base, realm, .. }) = store.read(|tx| tx.best_console(SERVE)).await? else {
            return Ok(None);
        };
        Ok(Some(Self { store: store.clone(), sign_in_base: base.clone(), base, realm }))
    }

    /// With no slash at the end.
    pub fn base(&self) -> &str {
        &self.base
    }

    pub fn approval(&self, id: &str) -> String {
        approval_url(&self.base, id)
    }

    /// Signs one browser in as `user` and shows the queue, or one approval. Never put it where an agent can read.
    /// The code is in the fragment, which reaches no server's log.
    pub async fn sign_in(&self, user: &str, approval: Option<&str>) -> Result<String> {
        self.sign_in_as(&Holder::Operator(Some(user.to_owned())), approval).await
    }

    pub(in crate::admin) async fn sign_in_as(
        &self,
        holder: &Holder,
        approval: Option<&str>,
    ) -> Result<String> {
        self.sign_in_to(holder, &approval.map(|id| format!("approvals/{id}")).unwrap_or_default()).await
    }

    /// As [`Self::sign_in`], and shows the list of runs.
    pub async fn sign_in_to_runs(&self, user: &str) -> Result<String> {
        self.sign_in_to(&Holder::Operator(Some(user.to_owned())), "runs").await
    }

    async fn sign_in_to(&self, holder: &Holder, page: &str) -> Result<String> {
        let code = random_text(26);
        BrowserCredential::code(&self.realm, &code).grant(&self.store, holder).await?;
        Ok(format!("{}/{page}#code={code}", self.sign_in_base))
    }
}
