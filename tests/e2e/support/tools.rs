//! What the ignored tests need besides Rust. Anything missing fails the test.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use super::{Process, Tollgate};

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// A program from the packages listed in `tests/tools/SET.*`.
pub fn tool(set: &str, program: &str) -> String {
    let tools = std::env::var_os("TOLLGATE_TEST_TOOLS").expect("run this test with scripts/test-all");
    let path = PathBuf::from(tools).join(set).join("bin").join(program);
    assert!(path.exists(), "{} is missing: run scripts/install-tools", path.display());
    path.into_os_string().into_string().unwrap()
}

/// The one file that `scripts/dist` made whose name ends so.
pub fn package(ending: &str) -> String {
    let files = std::fs::read_dir(checkout().join("dist")).expect("run this test with scripts/test-all");
    let mut paths: Vec<_> = files.map(|entry| entry.unwrap().path().display().to_string()).collect();
    paths.retain(|path| path.ends_with(ending));
    assert_eq!(paths.len(), 1, "dist/*{ending}: {paths:?}");
    paths.remove(0)
}

impl Tollgate {
    /// Starts `tollgate run FLAGS -- INTERPRETER SCRIPT`, for a script in `tests/clients`.
    pub fn run_client(&self, flags: &[&str], interpreter: &str, script: &str) -> Process {
        // An isolated agent is sure to see only its working directory.
        std::fs::copy(checkout().join("tests/clients").join(script), self.path("work").join(script)).unwrap();
        self.spawn(&[&["run"], flags, &["--", interpreter, script]].concat())
    }
}

/// A real call to a model provider, and what it cost.
#[derive(Clone, Deserialize)]
pub struct Recording {
    pub id: String,
    pub api: String,
    pub request: Value,
    pub content_type: String,
    pub reply: String,
    pub usd: Option<f64>,
}

pub fn recordings() -> Vec<Recording> {
    let path = checkout().join("../shared/recordings/exchanges.jsonl");
    let lines = std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
