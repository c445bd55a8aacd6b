//! Credentials whose hosts are so broad that the key could be sent to a third party.

use crate::base::target::split_port;
use crate::config::credential::{Credential, SecretSource};
use crate::matcher::pattern::HostPattern;

/// Well-known domains under which anybody can get a name.
const SHARED: &str = "co.uk org.uk com.au co.jp com.br com.cn co.in amazonaws.com cloudfront.net azure.com \
    openai.azure.com cognitiveservices.azure.com azurewebsites.net appspot.com run.app cloudfunctions.net web.app \
    github.io gitlab.io herokuapp.com vercel.app netlify.app workers.dev pages.dev fly.dev onrender.com hf.space \
    modal.run ngrok.io ngrok.app ngrok-free.app";
/// Nobody can register a name under these.
const PRIVATE: [&str; 4] = ["internal", "local", "localhost", "test"];

pub fn problem(credential: &Credential) -> Option<String> {
    if credential.host.is_empty() {
        return Some("can never be used: its `host` is an empty list".into());
    }
    // AWS gets a signature, and never the key.
    let is_sent = !matches!(credential.secret, SecretSource::Aws(_));
    let wide = credential.host.iter().find(|host| is_open_to_strangers(host, is_sent))?;
    Some(format!(
        "has a very wide scope: anybody can own a host that matches \"{wide}\", and the agent could send the real key \
         there. Name the service's own hosts"
    ))
}

fn is_open_to_strangers(pattern: &HostPattern, is_sent: bool) -> bool {
    let text = pattern.to_string();
    let name = split_port(&text).0;
    let is_private = PRIVATE.contains(&name.rsplit('.').next().unwrap_or_default());
    let is_shared =
        name.strip_prefix("*.").is_some_and(|domain| SHARED.split(' ').any(|known| known == domain));
    let has_any_owner = name.rsplit('.').take(2).any(|label| label.contains('*'));
    (has_any_owner && !is_private && !pattern.is_for_addresses()) || (is_shared && is_sent)
}
