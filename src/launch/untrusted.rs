//! The part of the summary that names the hosts at which a client did not accept Tollgate's certificate.

use std::collections::BTreeSet;

use crate::audit::Record;
use crate::base::text::shorten;
use crate::tls::IF_UNTRUSTED;

const MAX_HOSTS: usize = 50;

/// Prints the failed handshakes among these refusals, and returns the others.
pub fn print(refusals: Vec<Record>) -> Vec<Record> {
    let (failed, others): (Vec<_>, _) =
        refusals.into_iter().partition(|record| record.remedy.as_deref() == Some(IF_UNTRUSTED));
    let mut seen = BTreeSet::new();
    for record in failed.iter().filter(|record| seen.insert(&record.action)).take(MAX_HOSTS) {
        let action = record.action.as_deref().unwrap_or_default();
        tracing::info!("  refused (bad_request): {}", shorten(action, 300));
        record.message.iter().for_each(|message| tracing::info!("      {message}"));
    }
    if seen.len() == MAX_HOSTS {
        tracing::info!("  for further hosts, see `tollgate audit list`");
    }
    if !failed.is_empty() {
        tracing::info!("      {IF_UNTRUSTED}");
    }
    others
}
