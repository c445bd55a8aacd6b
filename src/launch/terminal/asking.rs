//! Whose questions a terminal asks, and where the answers go.

use anyhow::Result;
use parking_lot::Mutex;

use crate::admin::console::links::Links;
use crate::approval::{Decider, decide};
use crate::control::Control;

pub struct Asking<'a> {
    pub control: &'a Control,
    pub run: &'a str,
    pub owner: &'a str,
    /// Of this process's console. A run at a gateway has none.
    pub links: Option<&'a Links>,
    /// At a gateway, the ids that its owner may answer, as last fetched. A slow gateway must not stall the terminal.
    pub fetched: &'a Mutex<Vec<String>>,
}

impl Asking<'_> {
    pub fn decider(&self) -> Decider {
        Decider { by: self.owner.to_owned(), via: "terminal".into() }
    }

    /// The ids of what waits for this person in the run and its descendants, the oldest first.
    pub async fn pending(&self) -> Result<Vec<String>> {
        let Control::Local(store) = self.control else { return Ok(self.fetched.lock().clone()) };
        let run = self.run.to_owned();
        Ok(store.read(move |tx| decide::pending_in_family(tx, &run)).await?)
    }

    /// An approval's page in the console.
    pub async fn link(&self, id: &str) -> String {
        match (self.links, self.control) {
            (Some(links), _) => {
                links.sign_in(self.owner, Some(id)).await.unwrap_or_else(|_| links.approval(id))
            }
            (None, Control::Remote(api)) => api.approval_link(id),
            (None, Control::Local(_)) => id.to_owned(),
        }
    }
}
