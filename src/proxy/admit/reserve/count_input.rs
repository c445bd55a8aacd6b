//! Having the provider count a call's input, at its free endpoint and with the call's own key.
//!
//! That sends the call's content to the call's host, so it is confirmed like the call itself.

use std::time::Duration;

use bytes::Bytes;
use http::header::{
    ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, HeaderValue, SEC_WEBSOCKET_KEY,
    SEC_WEBSOCKET_VERSION,
};
use http::request::Parts;
use http_body_util::{BodyExt, Limited};
use tokio::time::{Instant, timeout_at};

use crate::base::body;
use crate::base::refusal::Reason;
use crate::proxy::admit::price::{Billing, Metered, Priced};
use crate::proxy::admit::{Stop, confirm};
use crate::proxy::exchange::Exchange;
use crate::upstream::route::Addresses;

const COUNT_WITHIN: Duration = Duration::from_secs(10);
const MAX_COUNT_REPLY: usize = 64 << 10;

/// None if there is no count. The wider bound then stands, which is safe.
pub(super) async fn count(
    priced: &mut Priced<'_>,
    addresses: Option<&Addresses>,
) -> Result<Option<u64>, Stop> {
    let Priced { judged, swaps, billing, .. } = priced;
    let (Billing::Model(metered), Some(addresses)) = (billing, addresses) else { return Ok(None) };
    let request = request_for(metered, judged.round.call.head.clone());
    let Some((mut head, content)) = request.filter(|(head, _)| swaps.cover(addresses.target(), head)) else {
        return Ok(None);
    };
    let (state, run) = (judged.round.exchange.state.clone(), judged.round.exchange.run.clone());
    let (upstream, deadline) = (&judged.round.snapshot.settings.upstream, Instant::now() + COUNT_WITHIN);

    confirm::recheck(judged).await?;
    let connecting = async {
        swaps.fetch(&state.broker, &run).await?;
        upstream.line(addresses, head.version).await
    };
    let Ok(Ok(line)) = timeout_at(deadline, connecting).await else { return Ok(None) };
    confirm::recheck(judged).await?;

    let mut counting = Exchange::open(state, run);
    counting.describe(&head.method, &format!("{}{}", addresses.target(), head.uri));
    counting.record.message =
        Some("Tollgate counted the input of a call that did not fit the budget.".into());
    counting.record.verdict = Some("allow".into());
    let sending = async {
        swaps.apply(&counting.state.broker, addresses.target(), &mut head, Some(&content)).ok()?;
        counting.sending();
        let request = http::Request::from_parts(head, body::whole(content));
        let confirm_again = async {
            let lost = |_| Reason::UpstreamFailed.because("The connection was lost.");
            confirm::recheck(judged).await.map_err(lost)
        };
        let response = upstream
            .send(line, addresses, request.into(), false, counting.memory_owner(), confirm_again)
            .await
            .ok()?;
        counting.record.status = Some(response.status().as_u16());
        let reply = response.status().is_success().then(|| response.into_body())?;
        metered
            .call
            .read_count(&Limited::new(reply, MAX_COUNT_REPLY).boxed_unsync().collect().await.ok()?.to_bytes())
    };
    Ok(timeout_at(deadline, sending).await.ok().flatten())
}

fn request_for(metered: &Metered, mut head: Parts) -> Option<(Parts, Bytes)> {
    let count = metered.call.count_request()?;
    // The query may hold the key, but `alt=sse` would ask for the count as a stream.
    let query = head
        .uri
        .query()
        .unwrap_or_default()
        .split('&')
        .filter(|field| !field.is_empty() && !field.starts_with("alt="));
    let query = query.collect::<Vec<_>>().join("&");
    head.uri = if query.is_empty() { count.path } else { format!("{}?{query}", count.path) }.parse().ok()?;
    for name in [CONTENT_ENCODING, ACCEPT_ENCODING, EXPECT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION] {
        head.headers.remove(name);
    }
    head.headers.insert(CONTENT_LENGTH, count.body.len().into());
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    Some((head, count.body))
}
