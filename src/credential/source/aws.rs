//! AWS keys, as configured or as those of a role that is assumed for one run. No other place is ever searched.

use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use aws_smithy_types::date_time::{DateTime, Format};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Request;
use http::header::CONTENT_TYPE;
use secrecy::ExposeSecret;
use serde_json::Value;

use super::{command, vault};
use crate::base::clock::Timestamp;
use crate::base::text::shorten;
use crate::config::secret::{AwsKeys, AwsRole, SecretSource};
use crate::credential::broker::Fetcher;
use crate::credential::cache::Lease;
use crate::credential::sigv4::{Keys, Signing};

/// The shortest session that STS allows. A session cannot be revoked, so it outlives its run by at most this long.
const SESSION_SECONDS: &str = "900";

pub async fn configured(fetcher: &Fetcher, config: &AwsKeys) -> Result<Keys> {
    let (id, secret, token) = match config {
        AwsKeys::Usual { id, secret, token } => (id, secret, fetcher.key(token).await.ok()),
        AwsKeys::Named { id, secret, token: Some(token) } => (id, secret, Some(fetcher.key(token).await?)),
        AwsKeys::Named { id, secret, token: None } => (id, secret, None),
        AwsKeys::Json(source) => return from_json(fetcher, source).await.context("cannot use `credentials`"),
    };
    Ok(Keys { id: fetcher.key(id).await?, secret: fetcher.key(secret).await?, token })
}

/// What a `credential_process` prints. It is fetched again after `refresh`, or sooner if it expires sooner.
async fn from_json(fetcher: &Fetcher, source: &SecretSource) -> Result<Keys> {
    if matches!(source, SecretSource::Env(_) | SecretSource::File(_)) {
        return Ok(fetch_json(fetcher.clone(), source.clone()).await?.value);
    }
    let fetch = || fetch_json(fetcher.clone(), source.clone());
    fetcher.broker.aws_keys.get(&(source.clone(), fetcher.refresh), fetch).await
}

/// Boxed, since sources nest.
fn fetch_json(fetcher: Fetcher, source: SecretSource) -> BoxFuture<'static, Result<Lease<Keys>>> {
    Box::pin(async move {
        // Not through the cache of texts, which would keep the keys after they have expired.
        let text = match &source {
            SecretSource::Command(config) => command::run(config).await?,
            SecretSource::Vault(config) => vault::read(&fetcher, config).await?,
            _ => fetcher.text(&source).await?.expose_secret().to_owned(),
        };
        read_json(&fetcher, &text)
    })
}

fn read_json(fetcher: &Fetcher, text: &str) -> Result<Lease<Keys>> {
    let json = serde_json::from_str::<Value>(text).ok().context("it is not JSON")?;
    let keys = remembered(fetcher, |name| json[name].as_str())?;
    let refresh_at = Timestamp::now().after(fetcher.refresh);
    let Some(expiry) = json["Expiration"].as_str().filter(|text| !text.is_empty()) else {
        return Ok(Lease::until(keys, refresh_at));
    };
    let expiry = parse_time(expiry).context("its Expiration is not a time such as 2030-01-31T12:00:00Z")?;
    ensure!(!expiry.has_passed(), "its keys expired at {expiry}; sign in to AWS again");
    Ok(Lease::until(keys, expiry.min(refresh_at)))
}

/// ISO 8601, with the zone as `Z`, `+01:00` or `+0100`, or in UTC with none.
fn parse_time(text: &str) -> Option<Timestamp> {
    let with_offset = |text: &str| DateTime::from_str(text, Format::DateTimeWithOffset).ok();
    let with_colon = || {
        let (start, minutes) = text.split_at_checked(text.len().checked_sub(2)?)?;
        with_offset(&format!("{start}:{minutes}"))
    };
    match with_offset(text).or_else(with_colon) {
        Some(time) => time.to_millis().ok().map(Timestamp::from_millis),
        None => humantime::parse_rfc3339_weak(text).ok().map(Timestamp::from),
    }
}

/// STS and a `credential_process` name the fields alike.
fn remembered<'a>(fetcher: &Fetcher, field: impl Fn(&str) -> Option<&'a str>) -> Result<Keys> {
    let given = ["AccessKeyId", "SecretAccessKey", "SessionToken"].into_iter().filter_map(&field);
    fetcher.broker.keyring.remember_all(&Vec::from_iter(given.filter(|value| !value.is_empty())))?;
    let remember = |value| fetcher.remember(value);
    let needed = |name| remember(field(name).with_context(|| format!("it has no {name}"))?);
    Ok(Keys {
        id: needed("AccessKeyId")?,
        secret: needed("SecretAccessKey")?,
        token: field("SessionToken").filter(|token| !token.is_empty()).map(remember).transpose()?,
    })
}

/// CloudTrail shows the session's name, and so the run, beside each call.
pub async fn assume(fetcher: &Fetcher, keys: &Keys, role: &AwsRole, run: &str) -> Result<Lease<Keys>> {
    let name = format!("tollgate-{run}");
    let fields = [
        ("Action", Some("AssumeRole")),
        ("Version", Some("2011-06-15")),
        ("RoleArn", Some(&role.arn)),
        ("RoleSessionName", Some(&name)),
        ("DurationSeconds", Some(SESSION_SECONDS)),
        ("Policy", role.policy.as_deref()),
        ("ExternalId", role.external_id.as_deref()),
    ];
    let given = fields.into_iter().filter_map(|(name, value)| Some((name, value?)));
    let form = Bytes::from(form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish());
    let request = Request::post(&role.url.path).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
    let (mut head, ()) = request.body(())?.into_parts();
    let signing = Signing::own(&role.region, "sts");
    signing.sign(&mut head, &role.url.target.authority(), Some(&form), keys, SystemTime::now())?;

    let reply = fetcher.call(&role.url.target, Request::from_parts(head, form)).await?;
    let text = String::from_utf8_lossy(reply.body());
    let document = roxmltree::Document::parse(&text).ok();
    let field = |name: &str| {
        let node = document.as_ref()?.descendants().find(|node| node.has_tag_name(name))?;
        node.text().map(str::trim)
    };
    if !reply.status().is_success() {
        // Scrubbed before it is cut, which could leave half a key.
        let said = [field("Code"), field("Message")].into_iter().flatten().collect::<Vec<_>>().join(": ");
        let said = fetcher.broker.keyring.scrubber().scrub_text(&said).into_owned();
        bail!("STS answered with status {} ({})", reply.status().as_u16(), shorten(&said, 300));
    }
    let keys = remembered(fetcher, field).context("cannot use the reply of STS")?;
    let expiry = field("Expiration").and_then(|text| humantime::parse_rfc3339_weak(text).ok());
    let life = expiry.and_then(|expiry| expiry.duration_since(SystemTime::now()).ok());
    let expiry = Timestamp::now().after(life.context("STS gave no Expiration in the future")?);
    for part in [&keys.id, &keys.secret].into_iter().chain(&keys.token) {
        fetcher.broker.keyring.expires(part, expiry);
    }
    Ok(Lease::until(keys, expiry))
}
