//! A person's groups from Microsoft Graph, where Entra has too many to put in a token.

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use http::Request;
use http::header::AUTHORIZATION;
use serde::Deserialize;

use super::http::send;
use crate::base::target::Target;
use crate::config::secret::Endpoint;
use crate::upstream::Upstream;

const PAGE_SIZE: usize = 999;
const MAX_PAGES: usize = 5;

#[derive(Deserialize)]
struct Page {
    value: Vec<Membership>,
    #[serde(rename = "@odata.nextLink")]
    next: Option<String>,
}

/// Of a group, a directory role or an administrative unit.
#[derive(Deserialize)]
struct Membership {
    id: String,
    #[serde(rename = "@odata.type")]
    kind: String,
}

/// Their ids, nested groups included. Unlike the call that the token points to, this one needs only `User.Read`.
pub async fn groups(upstream: &Upstream, graph: &Target, access_token: &str) -> Result<Vec<String>> {
    let mut url = format!("{graph}/v1.0/me/transitiveMemberOf?$select=id&$top={PAGE_SIZE}");
    let mut groups = Vec::new();
    for _ in 0..MAX_PAGES {
        let head = Request::builder().header(AUTHORIZATION, format!("Bearer {access_token}"));
        let page: Page = serde_json::from_slice(send(upstream, &url, head, Bytes::new()).await?.body())?;
        groups
            .extend(page.value.into_iter().filter(|it| it.kind == "#microsoft.graph.group").map(|it| it.id));
        let Some(next) = page.next else { return Ok(groups) };
        ensure!(
            next.parse::<Endpoint>().is_ok_and(|next| next.target == *graph),
            "its next page is at another host"
        );
        url = next;
    }
    bail!("there are over {}", MAX_PAGES * PAGE_SIZE)
}
