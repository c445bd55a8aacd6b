//! `pin = true`: a fetched document, such as an OpenAPI spec, that must stay as it was first seen.

use http::header::{IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, RANGE};
use http::{Method, Response};

use super::buffer;
use super::call::Call;
use super::exchange::Exchange;
use super::{mcp, reply};
use crate::approval::card::formatted;
use crate::base::body::{self, Body};
use crate::base::crypto::hash;
use crate::base::refusal::{Reason, Refusal};
use crate::pin::{self, Sighting};

pub struct Document {
    name: String,
}

impl Document {
    /// Makes the request ask for the whole document, since a part could not be compared.
    pub fn fetched_by(exchange: &Exchange, call: &mut Call) -> Option<Self> {
        if call.head.method != Method::GET {
            return None;
        }
        for name in [RANGE, IF_RANGE, IF_NONE_MATCH, IF_MODIFIED_SINCE] {
            call.head.headers.remove(name);
        }
        // Without the query, or one more field would make it a document that is seen for the first time.
        Some(Self { name: exchange.mask(&mcp::directory::endpoint(call)) })
    }

    pub async fn check(
        self,
        exchange: &mut Exchange,
        response: Response<Body>,
    ) -> Result<Response<Body>, Refusal> {
        let (gate, run) = (exchange.gate.clone(), exchange.run.clone());
        if response.status().is_client_error() || response.status().is_server_error() {
            return Ok(response);
        }
        let (mut head, body) = response.into_parts();
        let (mut body, mut allowance) =
            (reply::decompressed(&mut head, body, &exchange.buffers())?, gate.memory.for_body(run.root())?);
        let read = buffer::read(&mut body, &mut allowance, "to compare it with its pin").await;
        let (content, _) = read.map_err(|refusal| Reason::UpstreamFailed.because(refusal.message))?;
        // A redirect is pinned too, or it would be a way to serve the change from somewhere else.
        let text = match (head.headers.get(http::header::LOCATION), std::str::from_utf8(&content)) {
            (Some(place), _) if head.status.is_redirection() => {
                format!("redirect to {}", String::from_utf8_lossy(place.as_bytes()))
            }
            (_, Ok(text)) => exchange.turn(text.len()).await.run(|| formatted(text)),
            (_, Err(_)) => format!("binary content with the hash {}", hex::encode(hash([&content[..]]))),
        };
        let tools = vec![(pin::DOCUMENT.to_owned(), exchange.mask(&text) + "\n")];
        let sighting =
            Sighting { server: self.name.clone(), tools, is_last_page: true, runs: run.lineage.clone() };
        if !gate.store.write(move |tx| pin::observe(tx, &sighting)).await?.is_empty() {
            return Err(mcp::changed("This document has changed", &self.name));
        }
        Ok(Response::from_parts(head, body::holding(body::whole(content), allowance)))
    }
}
