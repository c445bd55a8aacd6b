//! `tollgate check`.

use anyhow::{Context, Result};
use serde_json::json;

use super::colour::Label;
use super::output::Output;
use crate::analysis::lint;
use crate::base::text::count;
use crate::config::secret::SecretSource;
use crate::config::{Config, Options};
use crate::control::explain::explain;
use crate::proxy::state::settings::Settings;
use crate::store::key::StoreKey;
use crate::tls::listener::ListenerTls;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tollgate check --config tollgate.toml --strict")]
pub struct Args {
    /// Exit with 1 on a warning too
    #[arg(long)]
    strict: bool,
}

pub fn execute(args: Args, options: &Options, output: Output) -> Result<u8> {
    let source = options.read()?;
    // As the proxy would, so that the files that the config names are checked too.
    let config = Settings::new(Config::parse(&source, options)?, &[])?.config;
    config.check_listeners()?;
    config.listener_tls().try_for_each(|(key, files)| ListenerTls::open(key, files).map(drop))?;
    // A variable is left to `doctor`: a config is often checked where the deployment's are not set.
    for (name, key) in [("key", &config.store.key), ("next_key", &config.store.next_key)] {
        if let Some(key) = key.as_ref().filter(|key| !matches!(key, SecretSource::Env(_))) {
            StoreKey::from_source(key, &options.env).with_context(|| format!("cannot use `store.{name}`"))?;
        }
    }
    let (mut tests, mut failures) = (0, Vec::new());
    for profile in config.profiles.values() {
        for test in &profile.tests {
            let got = explain(&config, profile, test, &super::user())?;
            if got.verdict != test.expect {
                failures.push(format!(
                    "{} (profile {}): expected {}. {}",
                    test.request,
                    profile.name,
                    test.expect.as_str(),
                    got.message
                ));
            }
            tests += 1;
        }
    }
    let warnings = lint::warnings(&source, &config)?;
    let ok = failures.is_empty() && (warnings.is_empty() || !args.strict);
    let summary = format!(
        "{} is valid; {}, {} failed, {}.",
        if options.path.is_some() { source.name.as_str() } else { "The built-in config" },
        count(tests, "test"),
        failures.len(),
        count(warnings.len() as u64, "warning")
    );
    let lines: Vec<_> = (warnings.iter().map(|text| (Label::Doubtful("warning: "), text.clone())))
        .chain(failures.iter().map(|text| (Label::Bad("failed: "), text.replace('\n', " "))))
        .chain([(Label::Plain(""), summary)])
        .collect();
    output.show_labelled(
        &json!({"ok": ok, "tests": tests, "failures": failures, "warnings": warnings}),
        &lines,
    )?;
    Ok(u8::from(!ok))
}
