//! `pin = true`: a fetched document, such as an OpenAPI spec, that must stay as it was first seen.

use http::Response;

use super::reply;
use crate::approval::card::formatted;
use crate::base::body::{self, Body};
use crate::base::crypto::hash;
use crate::base::refusal::{Reason, Refusal};
use crate::pin::{self, Sighting};
use crate::proxy::admit::Call;
use crate::proxy::body::buffer;
use crate::proxy::exchange::Exchange;
use crate::proxy::state::mcp_directory::endpoint_at;

pub struct Document {
    name: String,
}

impl Document {
    pub fn fetched_by(exchange: &Exchange, call: &Call) -> Self {
        // Without the query, or one more field would make it a document that is seen for the first time.
        Self { name: exchange.mask(&endpoint_at(&call.target, call.head.uri.path())) }
    }

    pub async fn check(
        self,
        exchange: &mut Exchange,
        response: Response<Body>,
    ) -> Result<Response<Body>, Refusal> {
        let (state, run) = (exchange.state.clone(), exchange.run.clone());
        if response.status().is_client_error() || response.status().is_server_error() {
            return Ok(response);
        }
        let (mut head, body) = response.into_parts();
        let (mut body, mut allowance) =
            (reply::decompressed(&mut head, body, &exchange.buffers())?, state.memory.for_body(run.root())?);
        let read = buffer::read(&mut body, &mut allowance, "to compare it with its pin").await;
        let (content, _) = read.map_err(|refusal| Reason::UpstreamFailed.because(refusal.message))?;
        // A redirect is pinned too, or it would be a way to serve the change from somewhere else.
        let text = match (head.headers.get(http::header::LOCATION), std::str::from_utf8(&content)) {
            (Some(place), _) if head.status.is_redirection() => {
                format!("redirect to {}", String::from_utf8_lossy(place.as_bytes()))
            }
            (_, Ok(text)) => exchange.compute(text.len(), || formatted(text)).await,
            (_, Err(_)) => format!("binary content with the hash {}", hex::encode(hash([&content[..]]))),
        };
        let tools = vec![(pin::DOCUMENT.to_owned(), exchange.mask(&text) + "\n")];
        let sighting =
            Sighting { server: self.name.clone(), tools, is_last_page: true, runs: run.lineage.clone() };
        if !pin::observe(&state.store, sighting).await?.is_empty() {
            return Err(pin::changed("This document has changed", &self.name));
        }
        Ok(Response::from_parts(head, body::holding(body::whole(content), allowance)))
    }
}
