//! The part of the summary that names the hosts at which a client did not accept Tollgate's certificate.

use std::collections::BTreeSet;

use crate::audit::Record;
use crate::base::text::shorten;
use crate::tls::IF_UNTRUSTED;

const MAX_HOSTS: usize = 50;

pub fn is_failed_handshake(record: &Record) -> bool {
    record.remedy.as_deref() == Some(IF_UNTRUSTED)
}

pub fn lines(failed: &[Record]) -> Vec<String> {
    let (mut seen, mut lines) = (BTreeSet::new(), Vec::new());
    for record in failed.iter().filter(|record| seen.insert(&record.action)).take(MAX_HOSTS) {
        let action = record.action.as_deref().unwrap_or_default();
        lines.push(format!("refused (bad_request): {}", shorten(action, 300)));
        lines.extend(record.message.iter().map(|message| format!("    {message}")));
    }
    if seen.len() == MAX_HOSTS {
        lines.push("for further hosts, see `tollgate audit list`".into());
    }
    if !failed.is_empty() {
        lines.push(format!("    {IF_UNTRUSTED}"));
    }
    lines
}
