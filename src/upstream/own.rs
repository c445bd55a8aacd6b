//! Tollgate's own calls to URLs that the operator chose, such as a secret store or a webhook.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http::header::{HeaderValue, USER_AGENT};
use http::{Request, Response, Version};
use http_body_util::{BodyExt, Limited};
use rustls::sign::CertifiedKey;

use super::dial::ServiceTls;
use super::pool::Pool;
use super::route::Router;
use super::{MemoryOwner, Upstream};
use crate::base::body;
use crate::base::target::Target;

impl Upstream {
    /// With the same routes, and connections of its own: what one service is trusted with must not spread to others.
    pub fn for_service(&self, tls: ServiceTls, client_key: Option<Arc<CertifiedKey>>) -> Self {
        Self {
            router: Router::new(self.router.config.clone(), self.router.listeners.clone()),
            dialler: self.dialler.for_service(tls, client_key),
            pool: Pool::start(),
        }
    }

    /// May reach internal addresses, but never cloud metadata addresses. It follows no redirect. `timeout` bounds the
    /// whole call. Errors name the host but not the path, which may be a secret.
    pub async fn call(
        &self,
        target: &Target,
        mut request: Request<Bytes>,
        timeout: Duration,
        max_reply: usize,
    ) -> Result<Response<Bytes>> {
        let agent = HeaderValue::from_static(concat!("tollgate/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().entry(USER_AGENT).or_insert(agent);
        let call = async {
            let vetted = self.router.vet_own(target).await?;
            let line = self.line(&vetted, Version::HTTP_11).await?;
            let (request, owner) = (request.map(body::whole), MemoryOwner::tollgate());
            let reply = self.send(line, &vetted, request.into(), true, owner, async { Ok(()) }).await;
            let (head, content) = reply.map_err(|failure| failure.refusal)?.into_parts();
            let content = Limited::new(content, max_reply).collect().await;
            let content = content.map_err(|error| anyhow!("cannot read the reply of {target}: {error}"))?;
            Ok(Response::from_parts(head, content.to_bytes()))
        };
        let in_time = tokio::time::timeout(timeout, call).await.ok();
        in_time.with_context(|| format!("{target} did not answer within {} seconds", timeout.as_secs()))?
    }
}
