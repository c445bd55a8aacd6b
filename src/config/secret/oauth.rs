//! `secret = { oauth = {..} }`.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Endpoint, SecretSource};
use crate::config::schema::written_as;
use crate::config::source::Source;
use crate::config::values::List;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "Written")]
pub struct Oauth {
    pub grant: Grant,
    pub scopes: List<String>,
    pub resource: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Grant {
    ClientCredentials(Client),
    RefreshToken(Client, SecretSource),
    /// Google's key file, which also names the token URL.
    ServiceAccount(SecretSource),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Client {
    pub token_url: Endpoint,
    pub id: String,
    pub secret: Option<SecretSource>,
    pub auth: ClientAuth,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ClientAuth {
    #[default]
    Basic,
    Post,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct Written {
    token_url: Option<Endpoint>,
    client_id: Option<String>,
    client_secret: Option<SecretSource>,
    #[serde(default)]
    client_auth: ClientAuth,
    refresh_token: Option<SecretSource>,
    service_account: Option<SecretSource>,
    #[serde(default)]
    scopes: List<String>,
    resource: Option<String>,
}

written_as!(Oauth => Written);

impl TryFrom<Written> for Oauth {
    type Error = &'static str;

    fn try_from(written: Written) -> Result<Self, Self::Error> {
        let (secret, auth) = (written.client_secret, written.client_auth);
        let grant =
            match (written.token_url, written.client_id, written.refresh_token, written.service_account) {
                (None, None, None, Some(key)) if secret.is_none() => Grant::ServiceAccount(key),
                (Some(token_url), Some(id), Some(token), None) => {
                    Grant::RefreshToken(Client { token_url, id, secret, auth }, token)
                }
                (Some(token_url), Some(id), None, None) if secret.is_some() => {
                    Grant::ClientCredentials(Client { token_url, id, secret, auth })
                }
                _ => {
                    return Err(
                        "`oauth` takes either `service_account`, or `token_url` and `client_id` with a \
                            `client_secret`, a `refresh_token` or both",
                    );
                }
            };
        Ok(Self { grant, scopes: written.scopes, resource: written.resource })
    }
}

impl Oauth {
    pub(super) fn inputs(&self) -> Vec<&SecretSource> {
        match &self.grant {
            Grant::ClientCredentials(client) => client.secret.iter().collect(),
            Grant::RefreshToken(client, token) => client.secret.iter().chain([token]).collect(),
            Grant::ServiceAccount(key) => vec![key],
        }
    }

    pub(super) fn resolve(&mut self, config: &Source) {
        let (secret, other) = match &mut self.grant {
            Grant::ClientCredentials(client) => (client.secret.as_mut(), None),
            Grant::RefreshToken(client, token) => (client.secret.as_mut(), Some(token)),
            Grant::ServiceAccount(key) => (None, Some(key)),
        };
        secret.into_iter().chain(other).for_each(|source| source.resolve(config));
    }
}
