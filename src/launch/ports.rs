//! The agent's ports for as long as it runs, and what the summary says of them.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;

use super::capture::Capture;
use super::port_watch::PortWatch;
use super::publish::{Mapping, Publisher};

const MAX_SHOWN: usize = 8;

pub struct Ports {
    publisher: Arc<Publisher>,
    watch: Option<PortWatch>,
}

/// The ports on which an isolated agent listened.
pub struct Listened {
    all: BTreeSet<u16>,
    published: Vec<Mapping>,
}

impl Ports {
    /// There is no `capture` if the agent is not isolated.
    pub fn open(run: &str, capture: Option<Arc<Capture>>, mappings: &[Mapping]) -> Result<Self> {
        let publisher = Publisher::start(run, capture.clone());
        mappings.iter().try_for_each(|mapping| publisher.publish(*mapping))?;
        Ok(Self { publisher, watch: capture.map(PortWatch::start) })
    }

    /// Call it once the agent has gone, and while its run can still be given records.
    pub async fn close(self) -> Listened {
        let published = self.publisher.close().await;
        let all = match self.watch {
            Some(watch) => watch.finish(&published).await,
            None => BTreeSet::new(),
        };
        Listened { all, published }
    }
}

impl Listened {
    pub fn print(&self) {
        let is_published = |port: u16| self.published.iter().any(|mapping| mapping.inner == port);
        let name =
            |port: &u16| if is_published(*port) { format!("{port} (published)") } else { port.to_string() };
        let mut names: Vec<_> = self.all.iter().take(MAX_SHOWN).map(name).collect();
        names
            .extend((self.all.len() > MAX_SHOWN).then(|| format!("and {} more", self.all.len() - MAX_SHOWN)));
        let hidden = self.all.iter().find(|port| !is_published(**port));
        let advice = hidden.map(|port| format!("; to reach it from this machine, pass `--publish {port}`"));
        if !names.is_empty() {
            let noun = if names.len() == 1 { "port" } else { "ports" };
            tracing::info!(
                "  the agent listened on {noun} {}{}",
                names.join(", "),
                advice.unwrap_or_default()
            );
        }
    }
}
