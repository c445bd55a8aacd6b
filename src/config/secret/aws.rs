//! `secret = { aws = {..} }`.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Endpoint, SecretSource};
use crate::config::schema::written_as;
use crate::config::source::Source;
use crate::config::values::List;

/// Where AWS's clients look for their keys. Both hold the same stand-in.
pub const AWS_VARIABLES: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "Written")]
pub struct Aws {
    pub keys: AwsKeys,
    pub role: Option<AwsRole>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum AwsKeys {
    /// `AWS_SESSION_TOKEN` counts if it is set.
    Usual {
        id: SecretSource,
        secret: SecretSource,
        token: SecretSource,
    },
    Named {
        id: SecretSource,
        secret: SecretSource,
        token: Option<SecretSource>,
    },
    /// The JSON that a `credential_process` prints.
    Json(SecretSource),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AwsRole {
    pub arn: String,
    pub policy: Option<String>,
    pub external_id: Option<String>,
    pub region: String,
    pub url: Endpoint,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct Written {
    access_key_id: Option<SecretSource>,
    secret_access_key: Option<SecretSource>,
    session_token: Option<SecretSource>,
    credentials: Option<SecretSource>,
    role_arn: Option<String>,
    policy: Option<String>,
    external_id: Option<String>,
    sts_region: Option<String>,
    sts_url: Option<Endpoint>,
}

written_as!(Aws => Written);

impl TryFrom<Written> for Aws {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let Written { role_arn, policy, external_id, sts_region, sts_url, .. } = written;
        let env = |name: &str| SecretSource::Env(List(vec![name.to_owned()]));
        let keys = match (
            written.access_key_id,
            written.secret_access_key,
            written.session_token,
            written.credentials,
        ) {
            (None, None, None, None) => {
                let [id, secret] = AWS_VARIABLES.map(env);
                AwsKeys::Usual { id, secret, token: env("AWS_SESSION_TOKEN") }
            }
            (Some(id), Some(secret), token, None) => AwsKeys::Named { id, secret, token },
            (None, None, None, Some(json)) => AwsKeys::Json(json),
            _ => {
                return Err(
                    "give both `access_key_id` and `secret_access_key`, or only `credentials`, or none"
                        .into(),
                );
            }
        };
        let Some(arn) = role_arn else {
            return match (policy, external_id, sts_region, sts_url) {
                (None, None, None, None) => Ok(Self { keys, role: None }),
                _ => Err(
                    "`policy`, `external_id`, `sts_region` and `sts_url` take effect only with `role_arn`"
                        .into(),
                ),
            };
        };
        if !arn.starts_with("arn:") {
            return Err("`role_arn` must look like arn:aws:iam::123456789012:role/NAME".into());
        }
        // STS counts white space against its limit.
        let compact =
            |text: String| serde_json::from_str::<serde_json::Value>(&text).map(|json| json.to_string());
        let policy =
            policy.map(compact).transpose().map_err(|error| format!("`policy` is not JSON: {error}"))?;
        let region = sts_region.unwrap_or_else(|| "us-east-1".into());
        if region.is_empty() || !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            return Err("`sts_region` must be a region such as eu-west-1".into());
        }
        let url = sts_url.map_or_else(|| format!("https://sts.{region}.amazonaws.com/").parse(), Ok)?;
        Ok(Self { keys, role: Some(AwsRole { arn, policy, external_id, region, url }) })
    }
}

impl Aws {
    pub(super) fn inputs(&self) -> Vec<&SecretSource> {
        match &self.keys {
            AwsKeys::Usual { id, secret, token } => vec![id, secret, token],
            AwsKeys::Named { id, secret, token } => [id, secret].into_iter().chain(token).collect(),
            AwsKeys::Json(json) => vec![json],
        }
    }

    pub(super) fn resolve(&mut self, config: &Source) {
        match &mut self.keys {
            AwsKeys::Usual { .. } => {}
            AwsKeys::Named { id, secret, token } => {
                [id, secret].into_iter().chain(token).for_each(|source| source.resolve(config));
            }
            AwsKeys::Json(json) => json.resolve(config),
        }
    }
}
