//! The admin token, which no agent is given.

use anyhow::{Context, Result, ensure};
use secrecy::ExposeSecret;

use crate::base::crypto::random_text;
use crate::config::credential::SecretSource;
use crate::config::file::Admin;
use crate::credential::keyring::{Keyring, Secret};
use crate::store::{Lock, Store};

const SHORTEST: usize = 16;

const SECRET: &str = "the admin token";

/// It is read through the keyring, which from then on scrubs it and keeps it out of the agent's environment.
pub enum Token {
    Configured(SecretSource),
    Made(Secret),
}

impl Token {
    /// Unless the config names one, it is made on first use and sealed in the store.
    pub async fn open(config: &Admin, store: &Store, keyring: &Keyring) -> Result<Self> {
        if let Some(source) = &config.token {
            let token = Self::Configured(source.clone());
            return token.current(keyring).map(|_| token);
        }
        let make = || Ok(format!("tga_{}", random_text(40)).into_bytes());
        let made = store.write(Lock::named(SECRET), move |tx| tx.secret(SECRET, make)).await?;
        keyring.remember(std::str::from_utf8(&made)?).map(Self::Made)
    }

    /// A file is read again, so that the token can be replaced without a restart.
    pub fn current(&self, keyring: &Keyring) -> Result<Secret> {
        match self {
            Self::Made(token) => Ok(token.clone()),
            Self::Configured(source) => {
                let token = keyring.read(source).context("cannot use `admin.token`")?;
                let text = token.expose_secret();
                ensure!(
                    text.len() >= SHORTEST && text.is_ascii(),
                    "`admin.token` needs at least {SHORTEST} characters, all of them ASCII"
                );
                Ok(token)
            }
        }
    }
}
