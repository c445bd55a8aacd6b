//! The source tree keeps the order that `docs/architecture.md` gives it.

use std::path::{Path, PathBuf};

use crate::support::checkout;

fn sources_in(directory: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let found = paths.flat_map(|path| if path.is_dir() { sources_in(&path) } else { vec![path] });
    found
        .filter(|path| path.extension().is_some_and(|end| end == "rs") && !path.ends_with("tests.rs"))
        .collect()
}

#[test]
fn imports_point_down_the_table_of_directories() {
    let page = std::fs::read_to_string(checkout().join("docs/architecture.md")).unwrap();
    let table =
        page.split("## The source tree").nth(1).unwrap().lines().filter(|line| line.starts_with("| `"));
    let cells = table.map(|row| row.split('|').nth(1).unwrap());
    let rows: Vec<Vec<_>> =
        cells.map(|cell| cell.split(',').map(|name| name.trim_matches([' ', '`', '/'])).collect()).collect();

    let directories = std::fs::read_dir(checkout().join("src")).unwrap().map(|entry| entry.unwrap().path());
    for directory in directories.filter(|path| path.is_dir()) {
        let row = rows.iter().position(|row| row.iter().any(|name| directory.ends_with(name)));
        let above = rows[..row.unwrap_or_else(|| panic!("{} is not listed", directory.display()))].concat();
        for path in sources_in(&directory) {
            let text = std::fs::read_to_string(&path).unwrap();
            let upward = above.iter().find(|name| text.contains(&format!("crate::{name}::")));
            assert_eq!(upward, None, "{} imports from above", path.display());
        }
    }
}
