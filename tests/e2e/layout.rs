//! The source tree keeps the order that `docs/architecture.md` gives it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::checkout;

/// For each folder, the sibling folders that it imports, each with one file that does so.
type Imports = BTreeMap<String, BTreeMap<String, PathBuf>>;

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path())
}

fn sources_in(directory: &Path) -> Vec<PathBuf> {
    let found =
        entries(directory).flat_map(|path| if path.is_dir() { sources_in(&path) } else { vec![path] });
    found.filter(|path| path.extension().is_some_and(|end| end == "rs")).collect()
}

/// The imports between the folders of `directory`, which is the module `module`.
fn imports_within(directory: &str, module: &str) -> Imports {
    let directory = checkout().join(directory);
    let folders = entries(&directory).filter(|path| path.is_dir());
    let names: Vec<_> = folders.map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()).collect();
    let mut imports = Imports::new();
    for name in &names {
        let imported = imports.entry(name.clone()).or_default();
        for path in sources_in(&directory.join(name)) {
            let text = fs::read_to_string(&path).unwrap();
            let depth =
                path.strip_prefix(&directory).unwrap().iter().count() - usize::from(path.ends_with("mod.rs"));
            let prefixes = [format!("{module}::"), "super::".repeat(depth)];
            let used: BTreeSet<_> = prefixes.iter().flat_map(|prefix| names_after(prefix, &text)).collect();
            let others = names.iter().filter(|other| *other != name && used.contains(other.as_str()));
            imported.extend(others.map(|other| (other.clone(), path.clone())));
        }
    }
    imports
}

/// `a` in `PREFIXa::b`, and every name in `PREFIX{a, b}`.
fn names_after<'a>(prefix: &str, text: &'a str) -> Vec<&'a str> {
    let is_separator = |c: char| !c.is_alphanumeric() && c != '_';
    let names = text.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split(';').next().unwrap().split(is_separator).collect(),
        None => Vec::from_iter(rest.split(is_separator).next()),
    });
    names.collect()
}

#[test]
fn imports_point_down_the_table_of_directories() {
    let page = fs::read_to_string(checkout().join("docs/architecture.md")).unwrap();
    let section = page.split("## The source tree").nth(1).unwrap().split("\n## ").next().unwrap();
    let cells =
        section.lines().filter(|line| line.starts_with("| `")).map(|row| row.split('|').nth(1).unwrap());
    let rows: Vec<Vec<_>> =
        cells.map(|cell| cell.split(',').map(|name| name.trim_matches([' ', '`', '/'])).collect()).collect();
    let row_of = |name: &str| {
        rows.iter().position(|row| row.contains(&name)).unwrap_or_else(|| panic!("src/{name} is not listed"))
    };

    let imports = imports_within("src", "crate");
    assert!(imports["cli"].contains_key("config"), "the test finds no imports");
    for (folder, imported) in &imports {
        let row = row_of(folder);
        for (other, file) in imported {
            assert!(row_of(other) >= row, "{} imports {other}, which is above it", file.display());
        }
    }
}

#[test]
fn imports_point_down_the_folders_of_the_proxy() {
    let order = ["inbound", "protocol", "outbound", "admit", "body", "exchange", "state"];
    let place = |name: &str| order.iter().position(|known| *known == name).expect(name);

    let imports = imports_within("src/proxy", "crate::proxy");
    assert!(imports["protocol"].contains_key("admit"), "the test finds no imports");
    for (folder, imported) in &imports {
        for (other, file) in imported {
            assert!(place(other) > place(folder), "{} imports {other}, which is above it", file.display());
        }
    }
}

#[test]
fn no_folders_import_each_other_in_a_cycle() {
    for (directory, module) in
        [("src", "crate"), ("src/analysis", "crate::analysis"), ("src/proxy", "crate::proxy")]
    {
        let mut left = imports_within(directory, module);
        // A folder that imports none of those left is in no cycle.
        while let Some((leaf, _)) = left.iter().find(|(_, imported)| imported.is_empty()) {
            let leaf = leaf.clone();
            left.remove(&leaf);
            for imported in left.values_mut() {
                imported.remove(&leaf);
            }
        }
        assert!(left.is_empty(), "a cycle in {directory}, among: {left:#?}");
    }
}
