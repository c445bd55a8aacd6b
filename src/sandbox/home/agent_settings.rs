//! What is changed in the copy of a coding agent's settings, besides its secrets.

use std::path::Path;

use serde_json::{Map, Value, json};

use crate::sandbox::project::Project;

pub const CLAUDE_KEY: &str = "ANTHROPIC_API_KEY";
/// Claude Code knows a key by this many of its last characters.
const KEY_ENDING: usize = 20;

/// `stand_in` is what the agent has in [`CLAUDE_KEY`].
pub fn adapt(settings: &mut Value, project: &Project, stand_in: Option<&str>) {
    let Value::Object(settings) = settings else { return };
    // Both Claude Code and Codex keep a table of all the user's projects, with their servers and prompts.
    if let Some(Value::Object(projects)) = settings.get_mut("projects") {
        let is_ours =
            |path: &Path| project.holds(path) || project.roots.iter().any(|it| it.starts_with(path));
        projects.retain(|path, _| is_ours(path.as_ref()));
    }
    settings.remove("githubRepoPaths");
    carry_over_key_choice(settings, stand_in);
}

/// Claude Code asks whether to use each new key, and a stand-in is one. Its answers hold parts of real keys.
fn carry_over_key_choice(settings: &mut Map<String, Value>, stand_in: Option<&str>) {
    let (Some(answers), Some(stand_in)) = (settings.remove("customApiKeyResponses"), stand_in) else {
        return;
    };
    let real = std::env::var(CLAUDE_KEY).unwrap_or_default();
    let is_about_it = |key: &Value| *key == ending(&real) || *key == ending(stand_in);
    let was_given = |answer: &&str| answers[answer].as_array().is_some_and(|it| it.iter().any(is_about_it));
    if let Some(answer) = ["rejected", "approved"].into_iter().find(was_given) {
        settings.insert("customApiKeyResponses".into(), json!({ answer: [ending(stand_in)] }));
    }
}

fn ending(key: &str) -> &str {
    key.get(key.len().saturating_sub(KEY_ENDING)..).unwrap_or_default()
}
