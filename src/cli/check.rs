//! `tollgate check`.

use anyhow::Result;
use serde_json::json;

use super::output::Output;
use crate::base::text::count;
use crate::config::Options;
use crate::proxy::explain::explain;
use crate::proxy::listener_tls::ListenerTls;
use crate::proxy::settings::Settings;

pub fn execute(options: &Options, output: Output) -> Result<u8> {
    // As the proxy would, so that the files that the config names are checked too.
    let config = Settings::new(options.load()?, &[])?.config;
    config.check_listeners()?;
    config.listener_tls().try_for_each(|(key, files)| ListenerTls::open(key, files).map(drop))?;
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
    output.show(&json!({"ok": failures.is_empty(), "tests": tests, "failures": failures}), |_| {
        let lines: String = failures.iter().map(|failure| format!("failed: {failure}\n")).collect();
        let name =
            options.path.as_ref().map_or("The built-in config".into(), |path| path.display().to_string());
        format!("{lines}{name} is valid; {}, {} failed.", count(tests, "test"), failures.len())
    })?;
    Ok(u8::from(!failures.is_empty()))
}
