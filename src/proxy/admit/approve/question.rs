//! A call as a person is shown it, and what makes another call the same one.

use base64::Engine;
use bytes::Bytes;
use http::HeaderMap;

use crate::approval::present::{TOOL_METHOD, heading};
use crate::approval::{HeldRequest, fingerprint};
use crate::audit::name_of;
use crate::base::crypto::{Hash, hash};
use crate::base::json::canonical;
use crate::base::redact::{self, is_secret_name, tokens};
use crate::base::refusal::Refusal;
use crate::base::text::{byte_size, count, shorten};
use crate::proxy::admit::call::Carrier;
use crate::proxy::admit::candidate::Round;
use crate::proxy::admit::{Call, Protocol};
use crate::proxy::exchange::Exchange;
use crate::quota::memory::Allowance;

/// UTF-8 of up to this size is shown as text, whatever characters it has.
const ALWAYS_TEXT: usize = 64 << 10;
/// How many characters of a call its summary is drawn from.
const MAX_SUMMARISED: usize = 16 << 10;
/// How many characters of a URL a summary keeps, for lists to tell it from others.
const MAX_URL: usize = 1000;

pub struct Presented {
    pub summary: String,
    pub request: Shown,
    pub fingerprint: Hash,
}

/// A request as the approver gets it.
pub struct Shown {
    pub request: HeldRequest,
    /// For the copies that storing it takes.
    pub allowance: Allowance,
}

pub(super) async fn present(
    Round { call, exchange, .. }: &mut Round<'_>,
    credential: Option<&str>,
) -> Result<Presented, Refusal> {
    let content = match (&call.carrier, call.tools.first()) {
        (Carrier::Push | Carrier::Reply, Some(tool)) => Bytes::from(canonical(&tool.args)),
        _ => call.read_body("to show it to an approver").await?,
    };
    let work = || {
        (
            shown(exchange, call, &content),
            identity(call, &content),
            what_happens(exchange, call, content.len()),
        )
    };
    let (shown, fingerprint, action) = exchange.compute(content.len(), work).await;
    let mut shown = shown?;
    let request = &mut shown.request;
    if let Some(tool) = call.tools.first().filter(|_| !call.protocol.checks().request_rules) {
        (request.method, request.url) = (TOOL_METHOD.into(), exchange.mask(&tool.full_name()));
        request.headers =
            vec![("source".into(), name_of(&tool.source)), ("server".into(), exchange.mask(&tool.server))];
    }
    let using = credential.map(|name| format!(", using the credential \"{name}\"")).unwrap_or_default();
    let summary = format!("{action}{using}");
    Ok(Presented { summary, request: shown, fingerprint })
}

fn identity(call: &Call, content: &[u8]) -> Hash {
    let (method, mut headers) = (&call.head.method, all_headers(call));
    match (&call.carrier, call.tools.first()) {
        (Carrier::Reply, Some(tool)) => hash([
            name_of(&tool.source).as_bytes(),
            tool.server.as_bytes(),
            tool.full_name().as_bytes(),
            content,
        ]),
        // Some frameworks open a new session for each call, and the legacy transport has its id in the URL.
        (Carrier::Mcp(message), _) if let Some(messages) = &message.content => {
            headers.remove("mcp-session-id");
            let place = if message.legacy.is_some() || call.protocol == Protocol::McpStdio {
                message.server.clone()
            } else {
                call.url()
            };
            fingerprint::of_request(method, &place, &headers, messages.identity().as_bytes())
        }
        _ => fingerprint::of_request(method, &call.url(), &headers, content),
    }
}

fn what_happens(exchange: &Exchange, call: &Call, size: usize) -> String {
    // The summary is stored unsealed. The approver reads what it masks in the request itself.
    let mask = |text: &str| redact::text(&shorten(&exchange.mask(text), MAX_SUMMARISED)).into_owned();
    let url = || heading::without_middle(&mask(&call.url()), MAX_URL);
    match call.tools.as_slice() {
        [] if call.protocol == Protocol::Tcp => {
            format!(
                "Open a TCP connection to {}, whose bytes pass unread",
                mask(&call.target.host_and_port())
            )
        }
        [] if call.upgrade.is_some() => format!("Open a WebSocket to {}", url()),
        [] if size == 0 => format!("Send {} to {}", call.head.method, url()),
        [] => format!("Send {} to {} with a body of {}", call.head.method, url(), byte_size(size)),
        [tool] => heading::of_tool(tool, &|text| tokens::mask(&mask(text)).into_owned()),
        tools => {
            let names: Vec<_> = tools.iter().map(|tool| tool.name.as_str()).collect();
            format!(
                "Make {} at {}: {}",
                count(tools.len() as u64, "tool call"),
                call.target.authority(),
                shorten(&mask(&names.join(", ")), 300)
            )
        }
    }
}

fn all_headers(call: &Call) -> HeaderMap {
    let mut headers = call.head.headers.clone();
    for (name, value) in call.body.trailers().into_iter().flatten() {
        headers.append(name, value.clone());
    }
    headers
}

/// In the URL and body only known keys are hidden: masking by a field's name would let an agent hide data from
/// the approver. A header that is named like a secret is hidden too, and says how much it hides.
pub fn shown(exchange: &Exchange, call: &Call, content: &[u8]) -> Result<Shown, Refusal> {
    let in_json = |byte: &u8| match byte {
        b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 2,
        0..0x20 => 6,
        _ => 1,
    };
    let as_text: usize = content.iter().map(in_json).sum();
    // A large body that is full of control characters is no text, and would grow sixfold as such.
    let text = std::str::from_utf8(content)
        .ok()
        .filter(|_| content.len() <= ALWAYS_TEXT || as_text <= 2 * content.len());
    let written = if text.is_some() { as_text } else { content.len() / 3 * 4 };
    let allowance = call.body.charge_for_storing(content.len(), written)?;
    let header = |(name, value): (&http::HeaderName, &http::HeaderValue)| {
        let given = String::from_utf8_lossy(value.as_bytes());
        let masked = exchange.mask(&given);
        let is_unknown_secret = masked == given && is_secret_name(name.as_str()) && name != "idempotency-key";
        let start = || shorten(&given, given.find(' ').filter(|&at| at < 16).map_or(0, |at| at + 1));
        (
            name.to_string(),
            if is_unknown_secret {
                format!("{} [masked, {}]", start(), byte_size(given.len()))
            } else {
                masked
            },
        )
    };
    let (body, body_is_base64) = match text {
        Some(text) => (exchange.mask(text), false),
        None => (base64::engine::general_purpose::STANDARD.encode(exchange.mask_bytes(content)), true),
    };
    let headers = all_headers(call).iter().map(header).collect();
    let (method, url) = (call.head.method.to_string(), exchange.mask(&call.url()));
    Ok(Shown { request: HeldRequest { method, url, headers, body, body_is_base64 }, allowance })
}
