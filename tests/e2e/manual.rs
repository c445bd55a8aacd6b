//! The manual's links lead somewhere, its examples work, and it names all that a user can set or meet.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;
use serde_json::Value;

use crate::listener_tls::certify;
use crate::support::*;

pub struct Page {
    path: PathBuf,
    text: String,
}

pub fn pages() -> Vec<Page> {
    let entries = ["", "docs", "docs/guides"].map(|it| fs::read_dir(checkout().join(it)).unwrap());
    let paths = entries.into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|end| end == "md")).map(Page::read).collect()
}

impl Page {
    fn read(path: PathBuf) -> Self {
        Self { text: fs::read_to_string(&path).unwrap(), path }
    }

    fn blocks(&self, language: &str) -> Vec<&str> {
        let fenced = self.text.split("```").skip(1).step_by(2);
        fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
    }

    fn prose(&self) -> String {
        self.text.split("```").step_by(2).collect()
    }

    /// As GitHub makes them from the headings.
    fn anchors(&self) -> Vec<String> {
        let prose = self.prose().to_lowercase();
        let headings = prose.lines().filter(|line| line.starts_with('#'));
        let titles = headings.map(|line| line.trim_start_matches(['#', ' ']).replace(' ', "-"));
        titles.map(|title| title.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")).collect()
    }

    /// Its TOML examples. One that shows only a `secret` is put in a credential.
    pub fn configs(&self) -> Vec<String> {
        let whole = |block: &str| match block.starts_with("secret = ") {
            true => format!("[[credential]]\nname = 'api'\nenv = 'API_KEY'\nhost = 'api.test'\n{block}"),
            false => block.to_owned(),
        };
        self.blocks("toml").into_iter().map(whole).collect()
    }
}

fn captured(pattern: &str, text: &str) -> Vec<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect()
}

fn leads_somewhere(from: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { from.to_owned() } else { from.parent().unwrap().join(file) };
    target.exists() && (anchor.is_empty() || Page::read(target).anchors().iter().any(|it| it == anchor))
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let (mut count, mut broken) = (0, Vec::new());
    for page in pages() {
        for link in captured(r"\]\(([^):]+)\)", &page.prose()) {
            count += 1;
            if !leads_somewhere(&page.path, &link) {
                broken.push(format!("{}: {link}", page.path.display()));
            }
        }
    }
    assert!(count > 100 && broken.is_empty(), "of {count} links: {broken:#?}");
}

#[test]
fn the_index_lists_every_page() {
    let docs = checkout().join("docs");
    let index = fs::read_to_string(docs.join("README.md")).unwrap();
    for page in pages().iter().filter(|page| !page.path.ends_with("README.md")) {
        if let Ok(name) = page.path.strip_prefix(&docs) {
            assert_contains(&index, &format!("]({})", name.display()));
        }
    }
}

#[tokio::test]
async fn every_config_example_loads_and_passes_its_tests() {
    let tollgate = Tollgate::on_sqlite("");
    certify(&tollgate, "tollgate.example.com");
    let (mut count, mut failed) = (0, Vec::new());
    for page in pages() {
        for config in page.configs() {
            count += 1;
            fs::write(tollgate.path("example.toml"), &config).unwrap();
            let checked = tollgate.cli(&["check", "--strict", "--config", "../example.toml"]).await;
            if !checked.stdout.contains("0 failed, 0 warnings") {
                failed.push(format!(
                    "{}:\n{config}{}{}",
                    page.path.display(),
                    checked.stdout,
                    checked.stderr
                ));
            }
        }
    }
    assert!(count > 30 && failed.is_empty(), "of {count} examples:\n{}", failed.join("\n"));
}

#[test]
fn every_command_example_parses() {
    let (mut count, mut failed) = (0, Vec::new());
    for page in pages() {
        for call in captured(r"(?m)^(tollgate [^#>|&\\\n]+)", &page.blocks("sh").concat()) {
            count += 1;
            if let Err(error) = tollgate::cli::tree().try_get_matches_from(call.split_whitespace())
                && error.use_stderr()
            {
                failed.push(format!("{}: {call}\n{error}", page.path.display()));
            }
        }
    }
    assert!(count > 30 && failed.is_empty(), "of {count} commands:\n{}", failed.join("\n"));
}

fn keys_of(schema: &Value) -> Vec<String> {
    match schema {
        Value::Array(items) => items.iter().flat_map(keys_of).collect(),
        Value::Object(fields) => {
            let own = schema["properties"].as_object().into_iter().flat_map(|keys| keys.keys().cloned());
            own.chain(fields.values().flat_map(keys_of)).collect()
        }
        _ => Vec::new(),
    }
}

#[test]
fn every_config_key_command_preset_and_reason_code_is_named() {
    let docs = checkout().join("docs");
    let code = pages()
        .into_iter()
        .filter(|page| page.path.starts_with(&docs))
        .flat_map(|page| [captured("`([^`]+)`", &page.prose()), page.configs()].concat());
    let named: BTreeSet<_> = captured(r"([\w-]+)", &Vec::from_iter(code).join(" ")).into_iter().collect();

    let tree = tollgate::cli::tree();
    let commands = tree.get_subcommands().filter(|command| !command.is_hide_set());
    let reasons = include_str!("../../src/base/refusal.rs");
    for names in [
        keys_of(&serde_json::to_value(tollgate::config::schema::schema()).unwrap()),
        commands.map(|command| command.get_name().to_owned()).collect(),
        tollgate::config::preset::PRESETS.iter().map(|(name, _)| (*name).to_owned()).collect(),
        captured(r#"StatusCode::\w+, "(\w+)""#, reasons),
    ] {
        let missing: BTreeSet<_> = names.iter().filter(|name| !named.contains(*name)).collect();
        assert!(names.len() > 20 && missing.is_empty(), "of {} names: {missing:?}", names.len());
    }
}
