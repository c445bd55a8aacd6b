//! Getting each secret that the config names.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Check, Status};
use crate::config::Options;
use crate::config::credential::{Credential, SecretSource};
use crate::credential::broker::Broker;
use crate::credential::keyring::Keyring;
use crate::proxy::state::settings::Settings;
use crate::store::Store;

pub async fn check(options: &Options, settings: &Settings, store: &Store) -> Vec<Check> {
    let keyring = Arc::new(Keyring::new(options.env.clone()));
    let broker = Broker::new(keyring.clone(), store.clone(), settings.upstream.clone());
    let (config, mut checks, mut tried) = (&settings.config, Vec::new(), HashSet::new());
    // A user with a subscription login does not need the preset's API key.
    let has_login = config.credentials().any(|credential| credential.is_login());
    for credential in config.credentials() {
        if tried.insert(&credential.secret) {
            let check = of_credential(&broker, credential).await;
            let is_spare = has_login && check.status == Status::Warning && !credential.is_login();
            checks.extend((!is_spare).then_some(check));
        }
    }
    if checks.is_empty() {
        let fix = "Set your model provider's key, such as OPENAI_API_KEY, or add --env-file .env";
        checks.push(
            Check::new("keys", Status::Warning, "none was found, so an agent gets no stand-in").fix(fix),
        );
    }
    // Next come Tollgate's own secrets, such as Slack's. Those of the store were checked by opening it.
    tried.extend(config.store.secrets());
    for source in config.secrets().filter(|source| tried.insert(*source)) {
        checks.push(match keyring.read(source) {
            Ok(_) => Check::new("secret", Status::Ok, origin(source)),
            Err(error) => Check::new("secret", Status::Failed, broker.describe(&error)).fix(fix_for(source)),
        });
    }
    broker.close().await;
    checks
}

async fn of_credential(broker: &Arc<Broker>, credential: &Credential) -> Check {
    let (name, source) = (format!("key {}", credential.name), &credential.secret);
    let fetcher = broker.fetcher(credential);
    let got = match source {
        SecretSource::Oauth(_) => fetcher.key(source).await.map(drop),
        _ => fetcher.learn(source).await.map(drop),
    };
    // A preset's service may be of use without a key.
    let if_missing = if credential.is_from_preset { Status::Warning } else { Status::Failed };
    match got {
        Ok(()) => Check::new(&name, Status::Ok, origin(source)),
        Err(error) => Check::new(&name, if_missing, broker.describe(&error)).fix(fix_for(source)),
    }
}

fn origin(source: &SecretSource) -> String {
    match source {
        SecretSource::Env(names) => format!("read from {}", names.join(" or ")),
        SecretSource::File(path) => format!("read from {}", path.display()),
        SecretSource::Command(command) => format!("printed by `{}`", command.name),
        SecretSource::Vault(vault) => format!("read from Vault, at {}", vault.path),
        SecretSource::Git(login) => {
            format!("your login at {}, from `gh` or git's credential helper", login.host)
        }
        SecretSource::Oauth(_) => "an access token was issued".into(),
        _ => "what it is made from was read; the service itself was not asked".into(),
    }
}

fn fix_for(source: &SecretSource) -> String {
    match source {
        SecretSource::Env(names) => {
            format!("Set {}, or name a file that does with --env-file", names.join(" or "))
        }
        SecretSource::File(path) => format!("Put the key alone in {}, readable by you", path.display()),
        SecretSource::Command(command) => {
            format!("See that `{}` is installed and signed in, and prints the key alone", command.name)
        }
        SecretSource::Vault(vault) => {
            format!(
                "Check the address and the token, until `vault kv get -field={} {}` works",
                vault.field, vault.path
            )
        }
        SecretSource::Git(login) => {
            format!("Run `gh auth login --hostname {}`, or give git a credential helper", login.host)
        }
        _ => "Sign in again, or correct what this credential's `secret` names".into(),
    }
}
