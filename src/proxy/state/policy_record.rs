//! Recording a change of policy in the audit log.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::audit::{Kind, Record};
use crate::base::text::shorten;
use crate::config::Config;
use crate::config::source::Source;
use crate::config::store::DatabaseUrl;
use crate::store::{Lock, Store};

/// For each list of names in a record.
const MAX_NAMES: usize = 1000;

/// As much of a config as shows how it has changed. It holds no secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct Outline {
    sha256: String,
    /// A hash of what it says, without comments and without the sections in which replicas may differ.
    meaning: String,
    /// The digest of each rule, by its profile and name.
    rules: BTreeMap<String, String>,
}

impl Outline {
    pub fn of(source: &Source, config: &Config) -> Self {
        // A password could be guessed from the hash of a file that is otherwise known.
        let text = match &config.store.url {
            Some(DatabaseUrl::Written(url)) => source.text.replace(url, ""),
            _ => source.text.clone(),
        };
        let mut rules = BTreeMap::new();
        for (name, profile) in &config.profiles {
            rules.extend(profile.rules.iter().map(|rule| (format!("{name}:{}", rule.name), rule.digest())));
        }
        let mut sections = source.text.parse::<toml::Table>().unwrap_or_default();
        sections.retain(|name, _| !["proxy", "admin", "store", "sidecar"].contains(&name));
        let sha256 = |text: &str| hex::encode(digest(&SHA256, text.as_bytes()));
        Self { sha256: sha256(&text), meaning: sha256(&sections.to_string()), rules }
    }

    /// A new version's presets can change the rules under the same config.
    fn differs_from(&self, old: &Self) -> bool {
        (&self.meaning, &self.rules) != (&old.meaning, &old.rules)
    }

    fn changed_from(&self, old: &Self, via: &str) -> Record {
        let only_in = |one: &Self, other: &Self| -> Vec<String> {
            one.rules.keys().filter(|name| !other.rules.contains_key(*name)).cloned().collect()
        };
        let edited =
            self.rules.iter().filter(|(name, now)| old.rules.get(*name).is_some_and(|then| then != *now));
        let changes = [
            ("added", only_in(self, old)),
            ("removed", only_in(old, self)),
            ("edited", edited.map(|(name, _)| name.clone()).collect()),
        ];
        let mut message = format!("from SHA-256 {} to {}", old.sha256, self.sha256);
        for (what, names) in changes.iter().filter(|(_, names)| !names.is_empty()) {
            message += &format!("; rules {what}: {}", shorten(&names.join(", "), MAX_NAMES));
        }
        Record { message: Some(message), via: Some(via.to_owned()), ..Record::new(Kind::PolicyChanged) }
    }

    /// For `serve`. It is compared with the last in the store, so a change by restart counts, and one that all replicas
    /// make counts once. `via` is `start` or `reload`.
    pub fn record_for_gateway(self, store: &Store, via: &'static str) {
        store.persist(Lock::named("policy"), move |tx| {
            let last = tx.gateway_policy()?.map(|json| serde_json::from_str::<Self>(&json)).transpose()?;
            if let Some(last) = last.as_ref().filter(|last| self.differs_from(last)) {
                tx.log(self.changed_from(last, via).entry([].into()));
            }
            tx.set_gateway_policy(&serde_json::to_string(&self)?)
        });
    }

    /// For `run`, whose policy is its own.
    pub fn record_for_run(&self, store: &Store, old: &Self) {
        if !self.differs_from(old) {
            return;
        }
        let record = self.changed_from(old, "reload");
        store.persist(Lock::named("policy"), move |tx| {
            let run = tx.own_run()?;
            tx.log(record.clone().entry(run.into_iter().collect()));
            Ok(())
        });
    }
}
