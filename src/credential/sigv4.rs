//! Signing a request again with real AWS keys.
//!
//! The agent's signature is not checked. Its access key id is a stand-in like any other, which works only with the
//! run's token. The signature says for which region and service, and over which headers, to sign.

use std::time::SystemTime;

use anyhow::{Context, Result};
use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode, sign,
};
use aws_sigv4::sign::v4;
use http::header::{AUTHORIZATION, HOST, HeaderValue};
use http::request::Parts;
use secrecy::ExposeSecret;

use super::keyring::Secret;

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const PAYLOAD_HASH: &str = "x-amz-content-sha256";
const UNSIGNED: &str = "UNSIGNED-PAYLOAD";
pub const QUERY_CREDENTIAL: &str = "X-Amz-Credential";
#[rustfmt::skip]
const QUERY_FIELDS: [&str; 7] = [
    "X-Amz-Algorithm", QUERY_CREDENTIAL, "X-Amz-Date", "X-Amz-Expires", "X-Amz-SignedHeaders",
    "X-Amz-Signature", "X-Amz-Security-Token",
];

#[derive(Clone, Debug)]
pub struct Keys {
    pub id: Secret,
    pub secret: Secret,
    pub token: Option<Secret>,
}

pub struct Signing {
    region: String,
    service: String,
    /// Besides Host and those that begin with `x-amz-`, which are always signed.
    headers: Vec<String>,
    is_presigned: bool,
}

/// The access key id of a signature, and how to sign again if Tollgate can.
pub type Signed = (String, Option<Signing>);

pub fn in_header(authorization: &str) -> Option<Signed> {
    let (algorithm, fields) = authorization.split_once(' ')?;
    if algorithm == "AWS" {
        return Some((fields.split_once(':')?.0.to_owned(), None));
    }
    let field = |name| fields.split(',').find_map(|field| field.trim().strip_prefix(name));
    let credential = algorithm.starts_with("AWS4-").then(|| field("Credential="))??;
    Some(Signing::read(algorithm, credential, field("SignedHeaders=").unwrap_or_default(), false))
}

/// For a presigned URL, whose field [`QUERY_CREDENTIAL`] is `credential`.
pub fn in_query(query: &str, credential: &str) -> Signed {
    let field = |wanted| {
        let found = form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == wanted);
        found.map(|(_, value)| value).unwrap_or_default()
    };
    Signing::read(&field("X-Amz-Algorithm"), credential, &field("X-Amz-SignedHeaders"), true)
}

impl Signing {
    /// For a call of Tollgate's own.
    pub fn own(region: &str, service: &str) -> Self {
        let headers = vec!["content-type".into()];
        Self { region: region.into(), service: service.into(), headers, is_presigned: false }
    }

    fn read(algorithm: &str, credential: &str, headers: &str, is_presigned: bool) -> Signed {
        let is_name = |name: &str| {
            (1..=64).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        let parts: Vec<_> = credential.split('/').collect();
        let signing = match parts[..] {
            [_, _, region, service, "aws4_request"]
                if algorithm == ALGORITHM && is_name(region) && is_name(service) =>
            {
                let headers = headers.split(';').map(str::to_ascii_lowercase).collect();
                Some(Self { headers, is_presigned, ..Self::own(region, service) })
            }
            _ => None,
        };
        (parts.first().copied().unwrap_or_default().to_owned(), signing)
    }

    pub fn is_for_s3(&self) -> bool {
        matches!(self.service.as_str(), "s3" | "s3-object-lambda" | "s3-outposts" | "s3express")
    }

    /// Why this request cannot be signed again, if that is so.
    pub fn obstacle(&self, head: &Parts) -> Option<&'static str> {
        if head.headers.get(PAYLOAD_HASH).is_some_and(|hash| hash.as_bytes().starts_with(b"STREAMING-AWS4-"))
        {
            Some("each chunk of its body is signed. Turn chunk or payload signing off in the client")
        } else {
            self.headers_to_sign(head).err().map(|_| "a signed header is not UTF-8")
        }
    }

    /// Whether the body must be read for its hash. S3's clients state the hash, so uploads stream.
    pub fn needs_body(&self, head: &Parts) -> bool {
        self.stated_hash(head).is_none()
    }

    fn stated_hash<'a>(&self, head: &'a Parts) -> Option<&'a str> {
        let stated = head.headers.get(PAYLOAD_HASH).and_then(|hash| hash.to_str().ok());
        stated.or((self.is_presigned && self.is_for_s3()).then_some(UNSIGNED))
    }

    fn headers_to_sign<'a>(&self, head: &'a Parts) -> Result<Vec<(&'a str, &'a str)>, std::str::Utf8Error> {
        let is_signed = |name: &str| {
            name == HOST || name.starts_with("x-amz-") || self.headers.iter().any(|own| own == name)
        };
        let signed = head.headers.iter().filter(|(name, _)| is_signed(name.as_str()));
        signed.map(|(name, value)| Ok((name.as_str(), std::str::from_utf8(value.as_bytes())?))).collect()
    }

    /// `body` is what will be sent, if it has been read. The signature always goes in the header, so that no URL
    /// that works without Tollgate ever exists.
    pub fn sign(
        &self,
        head: &mut Parts,
        authority: &str,
        body: Option<&[u8]>,
        keys: &Keys,
        time: SystemTime,
    ) -> Result<()> {
        let stated = self.stated_hash(head).map(str::to_owned);
        let mut settings = SigningSettings::default();
        if stated.is_some() || self.is_for_s3() {
            settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        }
        if self.is_for_s3() {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        }
        let payload = match (stated, body) {
            // The body may have been changed since the agent hashed it.
            (Some(hash), Some(body)) if hex::decode(&hash).is_ok() => SignableBody::Bytes(body),
            (Some(stated), _) => SignableBody::Precomputed(stated),
            (None, body) => SignableBody::Bytes(body.context("its body has not been read")?),
        };
        for name in [AUTHORIZATION.as_str(), "x-amz-date", "x-amz-security-token", PAYLOAD_HASH] {
            head.headers.remove(name);
        }
        head.headers.insert(HOST, authority.parse()?);
        if self.is_presigned {
            remove_query_signature(head)?;
        }

        let token = keys.token.as_ref().map(|token| token.expose_secret().to_owned());
        let identity =
            Credentials::new(keys.id.expose_secret(), keys.secret.expose_secret(), token, None, "tollgate")
                .into();
        let params = v4::SigningParams::builder().identity(&identity).time(time).settings(settings);
        let params = params.region(&self.region).name(&self.service).build()?.into();
        let url =
            format!("https://{authority}{}", head.uri.path_and_query().map_or("/", |path| path.as_str()));
        let request = SignableRequest::new(
            head.method.as_str(),
            url,
            self.headers_to_sign(head)?.into_iter(),
            payload,
        )?;
        for header in sign(request, &params)?.into_parts().0.into_parts().0 {
            let mut value = HeaderValue::try_from(header.value())?;
            value.set_sensitive(true);
            head.headers.insert(header.name(), value);
        }
        Ok(())
    }
}

fn remove_query_signature(head: &mut Parts) -> Result<()> {
    let is_kept = |field: &&str| {
        form_urlencoded::parse(field.as_bytes())
            .next()
            .is_some_and(|(name, _)| !QUERY_FIELDS.contains(&&*name))
    };
    let query = head.uri.query().unwrap_or_default().split('&').filter(is_kept).collect::<Vec<_>>().join("&");
    let mark = if query.is_empty() { "" } else { "?" };
    let mut url = head.uri.clone().into_parts();
    url.path_and_query = Some(format!("{}{mark}{query}", head.uri.path()).parse()?);
    head.uri = url.try_into()?;
    Ok(())
}
