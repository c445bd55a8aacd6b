//! A call as a person is shown it, and what makes another call the same one.

use base64::Engine;
use bytes::Bytes;
use http::HeaderMap;

use crate::approval::{HeldRequest, fingerprint};
use crate::audit::name_of;
use crate::base::crypto::{Hash, hash};
use crate::base::json::canonical;
use crate::base::redact::{self, is_secret_name};
use crate::base::refusal::Refusal;
use crate::base::text::{byte_size, count, shorten};
use crate::proxy::admit::call::Carrier;
use crate::proxy::admit::candidate::Round;
use crate::proxy::admit::{Call, Protocol};
use crate::proxy::exchange::Exchange;
use crate::quota::memory::Allowance;
use crate::tool::call::{ToolCall, ToolSource};

/// UTF-8 of up to this size is shown as text, whatever characters it has.
const ALWAYS_TEXT: usize = 64 << 10;
/// How many characters of a call its summary is drawn from.
const MAX_SUMMARISED: usize = 16 << 10;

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
    let (shown, fingerprint) =
        exchange.compute(content.len(), || (shown(exchange, call, &content), identity(call, &content))).await;
    let mut shown = shown?;
    let request = &mut shown.request;
    if let Some(tool) = call.tools.first().filter(|_| !call.protocol.checks().request_rules) {
        (request.method, request.url) = ("TOOL".into(), exchange.mask(&tool.full_name()));
        request.headers =
            vec![("source".into(), name_of(&tool.source)), ("server".into(), exchange.mask(&tool.server))];
    }
    let using = credential.map(|name| format!(", using the credential \"{name}\"")).unwrap_or_default();
    let summary = format!("{}{using}", what_happens(exchange, call, content.len()));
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
    let brief = |text: &str, limit| {
        shorten(&redact::text(&shorten(&exchange.mask(text), MAX_SUMMARISED)), limit).into_owned()
    };
    match call.tools.as_slice() {
        [] if call.protocol == Protocol::Tcp => {
            format!(
                "Open a TCP connection to {}, whose bytes pass unread",
                brief(&call.target.host_and_port(), 300)
            )
        }
        [] if call.upgrade.is_some() => format!("Open a WebSocket to {}", brief(&call.url(), 300)),
        [] if size == 0 => format!("Send {} to {}", call.head.method, brief(&call.url(), 300)),
        [] => format!(
            "Send {} to {} with a body of {}",
            call.head.method,
            brief(&call.url(), 300),
            byte_size(size)
        ),
        [tool] => brief(&describe(tool), 400),
        tools => {
            let names: Vec<_> = tools.iter().map(|tool| tool.name.as_str()).collect();
            format!(
                "Make {} at {}: {}",
                count(tools.len() as u64, "tool call"),
                call.target.authority(),
                brief(&names.join(", "), 300)
            )
        }
    }
}

fn describe(tool: &ToolCall) -> String {
    let (name, ToolCall { source, server, args, .. }) = (tool.full_name(), tool);
    let list = |key: &str| {
        args[key]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|item| item.as_str())
            .collect::<Vec<_>>()
            .join(", ")
    };
    let repository = || format!("{} on {server}", args["repository"].as_str().unwrap_or_default());
    match (source, name.as_str()) {
        (ToolSource::Http, "git.push") if list("deleted") == list("refs") => {
            format!("Delete {} from {}", list("refs"), repository())
        }
        (ToolSource::Http, "git.push") if list("deleted").is_empty() => {
            format!("Push {} to {}", list("refs"), repository())
        }
        (ToolSource::Http, "git.push") => {
            format!("Delete {} while pushing {} to {}", list("deleted"), list("refs"), repository())
        }
        (ToolSource::Http, "graphql.mutation") if list("fields").is_empty() => {
            format!("Send {server} a GraphQL request that cannot be read")
        }
        (ToolSource::Http, "graphql.mutation") => {
            format!("Run the GraphQL mutation {} on {server}", list("fields"))
        }
        (ToolSource::Mcp, "mcp.sampling") => format!("Let {server} put its own prompt to the agent's model"),
        (ToolSource::Model, _) => format!("Let the agent run its tool {name} with {args}"),
        (ToolSource::Provider, _) => format!("Let the model's provider run {name} ({server}) with {args}"),
        (ToolSource::Http | ToolSource::Mcp, _) => format!("Call the tool {name} on {server} with {args}"),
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
