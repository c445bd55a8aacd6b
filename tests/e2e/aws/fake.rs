//! S3, STS and Bedrock behind a check of SigV4 that is written from AWS's description and shares no code with
//! Tollgate's signer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_lc_rs::{digest, hmac};
use aws_smithy_eventstream::frame::write_message_to;
use aws_smithy_types::event_stream::{Header, HeaderValue, Message};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::Response;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::json;

use crate::support::*;

pub const KEY_ID: &str = "AKIAREAL0123456789AB";
pub const SECRET: &str = "real/aws+Secret0123456789abcdefghijklmno";
pub const ROLE: &str = "arn:aws:iam::123456789012:role/agent";

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

#[derive(Default)]
pub struct Account {
    /// By access key id: the secret key, and a session's token.
    pub keys: BTreeMap<String, (String, Option<String>)>,
    /// The form of each AssumeRole.
    pub sessions: Vec<BTreeMap<String, String>>,
    pub session_seconds: u64,
    pub objects: BTreeMap<String, Vec<u8>>,
    parts: BTreeMap<u32, Vec<u8>>,
}

pub async fn start() -> (Origin, Arc<Mutex<Account>>) {
    let keys = BTreeMap::from([(KEY_ID.to_owned(), (SECRET.to_owned(), None))]);
    let account = Arc::new(Mutex::new(Account { keys, session_seconds: 900, ..Account::default() }));
    let shared = account.clone();
    let origin = Origin::new(Transport::Tls, move |seen| {
        let mut account = shared.lock();
        let answer = account.verify(&seen).and_then(|service| match service.as_str() {
            "sts" => account.assume_role(&seen),
            "s3" => account.s3(&seen),
            _ => Ok(bedrock(&seen)),
        });
        // S3 too repeats the request in its errors.
        let error = |code| format!("<Error><Code>{code}</Code><Message>{:?}</Message></Error>", seen.headers);
        std::future::ready(answer.unwrap_or_else(|code| respond(403, &[], full(error(code)))))
    });
    (origin.await, account)
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest::digest(&digest::SHA256, bytes))
}

/// The access key id that a request was signed with.
pub fn signer(seen: &Seen) -> &str {
    seen.header("authorization").unwrap().split(['=', '/']).nth(1).unwrap()
}

fn fields(form: &[u8]) -> BTreeMap<String, String> {
    form_urlencoded::parse(form).into_owned().collect()
}

fn canonical_request(seen: &Seen, service: &str, signed: &str, payload: &str) -> String {
    let (path, query) = seen.target.split_once('?').unwrap_or((&seen.target, ""));
    let escape = |text: &str| utf8_percent_encode(text, RESERVED).to_string();
    let segment = |text| {
        if service == "s3" { escape(&percent_decode_str(text).decode_utf8_lossy()) } else { escape(text) }
    };
    let path = path.split('/').map(segment).collect::<Vec<_>>().join("/");
    let query: Vec<_> = fields(query.as_bytes())
        .iter()
        .map(|(name, value)| format!("{}={}", escape(name), escape(value)))
        .collect();
    let line = |name| {
        format!(
            "{name}:{}\n",
            seen.header(name).unwrap_or("?").split_whitespace().collect::<Vec<_>>().join(" ")
        )
    };
    let headers: String = signed.split(';').map(line).collect();
    [&seen.method, &path, &query.join("&"), &headers, signed, payload].join("\n")
}

impl Account {
    /// Returns the service that the request is signed for.
    fn verify(&self, seen: &Seen) -> Result<String, &'static str> {
        let authorization = seen.header("authorization").ok_or("MissingAuthenticationToken")?;
        let field =
            |name| authorization.split([' ', ',']).find_map(|field| field.strip_prefix(name)).unwrap();
        let ((id, scope), signed) = (field("Credential=").split_once('/').unwrap(), field("SignedHeaders="));
        let (secret, token) = self.keys.get(id).ok_or("InvalidAccessKeyId")?;
        let service = scope.split('/').nth(2).unwrap();
        let time = seen.header("x-amz-date").unwrap();
        let this_year = &humantime::format_rfc3339(SystemTime::now()).to_string()[..4];
        let mut needed = seen
            .headers
            .keys()
            .map(|name| name.as_str())
            .filter(|name| *name == "host" || name.starts_with("x-amz-"));
        let (actual, stated) = (sha256(&seen.body), seen.header("x-amz-content-sha256"));
        for (holds, otherwise) in [
            (seen.header("x-amz-security-token") == token.as_deref(), "InvalidToken"),
            (time[..4] >= *this_year && scope.starts_with(&time[..8]), "RequestTimeTooSkewed"),
            (needed.all(|name| signed.split(';').any(|other| other == name)), "HeadersNotSigned"),
            (!seen.target.contains("X-Amz-"), "OnlyOneAuthMechanismAllowed"),
            (
                stated.map_or(service != "s3", |hash| hash == actual || hash.contains("UNSIGNED")),
                "XAmzContentSHA256Mismatch",
            ),
        ] {
            holds.then_some(()).ok_or(otherwise)?;
        }
        let request = canonical_request(seen, service, signed, stated.unwrap_or(&actual));
        let text = ["AWS4-HMAC-SHA256", time, scope, &sha256(request.as_bytes())].join("\n");
        let signature =
            scope.split('/').chain([&*text]).fold(format!("AWS4{secret}").into_bytes(), |key, part| {
                hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().to_vec()
            });
        (hex::encode(signature) == field("Signature="))
            .then(|| service.to_owned())
            .ok_or("SignatureDoesNotMatch")
    }

    fn assume_role(&mut self, seen: &Seen) -> Result<Response<Body>, &'static str> {
        let form = fields(&seen.body);
        let name = &form["RoleSessionName"];
        let is_name =
            name.len() <= 64 && name.chars().all(|c| c.is_ascii_alphanumeric() || "_+=,.@-".contains(c));
        if form["Action"] != "AssumeRole" || form["RoleArn"] != ROLE || !is_name {
            return Err("AccessDenied");
        }
        self.sessions.push(form);
        let [id, secret, token] =
            ["ASIASESSION00000000", "session/Secret+0123456789-", "session/Token+0123456789-"]
                .map(|start| format!("{start}{}", self.sessions.len()));
        let expiry =
            humantime::format_rfc3339_millis(SystemTime::now() + Duration::from_secs(self.session_seconds));
        let reply = format!(
            r#"<AssumeRoleResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/"><AssumeRoleResult><Credentials>
               <AccessKeyId>{id}</AccessKeyId><SecretAccessKey>{secret}</SecretAccessKey>
               <SessionToken>{token}</SessionToken><Expiration>{expiry}</Expiration>
               </Credentials></AssumeRoleResult></AssumeRoleResponse>"#
        );
        self.keys.insert(id, (secret, Some(token)));
        Ok(ok(reply))
    }

    fn s3(&mut self, seen: &Seen) -> Result<Response<Body>, &'static str> {
        let (path, query) = seen.target.split_once('?').unwrap_or((&seen.target, ""));
        let (name, query) =
            (percent_decode_str(&path[1..]).decode_utf8_lossy().into_owned(), fields(query.as_bytes()));
        let reply = match (seen.method.as_str(), query.get("partNumber")) {
            ("PUT", Some(number)) => {
                self.parts.insert(number.parse().unwrap(), content(seen)?).map(|_| Vec::new())
            }
            ("PUT", None) => self.objects.insert(name, content(seen)?).map(|_| Vec::new()),
            ("POST", _) if query.contains_key("uploads") => Some(
                b"<InitiateMultipartUploadResult><UploadId>a+b/c=</UploadId></InitiateMultipartUploadResult>"
                    .into(),
            ),
            ("POST", _) => {
                self.objects
                    .insert(name, std::mem::take(&mut self.parts).into_values().collect::<Vec<_>>().concat());
                Some(b"<CompleteMultipartUploadResult/>".into())
            }
            _ => Some(self.objects.get(&name).ok_or("NoSuchKey")?.clone()),
        };
        Ok(respond(200, &[("etag", "\"tag\"")], full(reply.unwrap_or_default())))
    }
}

/// An upload without its aws-chunked framing, if its length and trailing checksum hold.
fn content(seen: &Seen) -> Result<Vec<u8>, &'static str> {
    let Some(length) = seen.header("x-amz-decoded-content-length") else { return Ok(seen.body.to_vec()) };
    let (mut content, mut rest) = (Vec::new(), &seen.body[..]);
    loop {
        let (line, after) = rest.split_at(memchr::memchr(b'\n', rest).unwrap() + 1);
        let size = usize::from_str_radix(std::str::from_utf8(line).unwrap().trim(), 16).unwrap();
        if size == 0 {
            let mut crc = flate2::Crc::new();
            crc.update(&content);
            let trailer = format!("x-amz-checksum-crc32:{}", BASE64_STANDARD.encode(crc.sum().to_be_bytes()));
            let holds = after.trim_ascii() == trailer.as_bytes() && length == content.len().to_string();
            return holds.then_some(content).ok_or("BadDigest");
        }
        content.extend_from_slice(&after[..size]);
        rest = &after[size + 2..];
    }
}

/// Reads 10 tokens, and writes as many as it may.
fn bedrock(seen: &Seen) -> Response<Body> {
    let usage = json!({ "inputTokens": 10, "outputTokens": seen.json()["inferenceConfig"]["maxTokens"] });
    let (kind, body) = match seen.target.rsplit('/').next().unwrap() {
        "count-tokens" => ("application/json", json!({ "inputTokens": 10 }).to_string().into_bytes()),
        "converse" => {
            let message = json!({ "role": "assistant", "content": [{ "text": "Hi there" }] });
            let reply = json!({ "output": { "message": message }, "stopReason": "end_turn", "usage": usage });
            ("application/json", reply.to_string().into_bytes())
        }
        _ => {
            let mut stream = Vec::new();
            for (name, event) in [
                ("contentBlockDelta", json!({ "contentBlockIndex": 0, "delta": { "text": "Hi there" } })),
                ("messageStop", json!({ "stopReason": "end_turn" })),
                ("metadata", json!({ "usage": usage })),
            ] {
                let headers = [(":message-type", "event"), (":event-type", name)]
                    .map(|(name, value)| Header::new(name, HeaderValue::String(value.into())));
                write_message_to(&Message::new_from_parts(headers.into(), event.to_string()), &mut stream)
                    .unwrap();
            }
            ("application/vnd.amazon.eventstream", stream)
        }
    };
    respond(200, &[("content-type", kind)], full(body))
}
