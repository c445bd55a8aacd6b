//! Whatever a run does to files, `undo` brings back exactly what was there, and undoing that brings back the rest.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::*;

/// As bash reads them. Few enough that changes meet.
const NAMES: &[&str] = &["a", "b", "d", "'a b'", "-f", r"$'\n'", r"$'\xff\xfe'", "é", "'*'", ".gitignore"];

fn path() -> impl Strategy<Value = String> {
    let name = || {
        prop::sample::select(NAMES)
            .prop_filter("macOS takes only UTF-8", |it| cfg!(target_os = "linux") || !it.contains("xff"))
    };
    prop_oneof![4 => name().prop_map(str::to_owned), 3 => (name(), name()).prop_map(|(a, b)| format!("{a}/{b}"))]
}

fn change() -> impl Strategy<Value = String> {
    let modes = prop::sample::select(&["0", "400", "444", "500", "644", "755", "1777", "4755"][..]);
    (0..12, path(), path(), modes, 0..1000).prop_map(|(kind, a, b, mode, number)| match kind {
        0 | 1 => format!("echo {number} >./{a}"),
        2 => format!("head -c {number} /dev/zero >>./{a}"),
        3 | 4 => format!("mkdir -p ./{a}"),
        5 => format!("rm -rf ./{a}"),
        6 | 7 => format!("mv ./{a} ./{b}"),
        8 => format!("ln -s ./{b} ./{a}"),
        9 => format!("ln ./{a} ./{b}"),
        10 => format!("chmod {mode} ./{a}"),
        // The same size and the same time.
        _ => format!("[ -f ./{a} ] && touch -r ./{a} $T && printf X 1<>./{a} && touch -r $T ./{a}"),
    })
}

/// Each name with its mode, and its content or its link's text.
fn contents(path: &Path, found: &mut BTreeMap<PathBuf, (u32, Vec<u8>)>) {
    let about = path.symlink_metadata().unwrap();
    let mut content =
        fs::read_link(path).map(|text| OsStr::as_bytes(text.as_os_str()).to_vec()).unwrap_or_default();
    if !about.is_symlink() {
        fs::set_permissions(path, fs::Permissions::from_mode(0o700)).unwrap();
        match about.is_dir() {
            true => fs::read_dir(path).unwrap().for_each(|entry| contents(&entry.unwrap().path(), found)),
            false => content = fs::read(path).unwrap(),
        }
        fs::set_permissions(path, about.permissions()).unwrap();
    }
    found.insert(path.to_owned(), (about.mode(), content));
}

#[tokio::test]
async fn random_changes_come_back_exactly() {
    let mut runner = TestRunner::new(Config { rng_seed: RngSeed::Fixed(15), ..Config::default() });
    let mut script = || {
        format!(
            "T=$(mktemp); {}; rm $T; true",
            prop::collection::vec(change(), 40).new_tree(&mut runner).unwrap().current().join("\n")
        )
    };
    for _ in 0..16 {
        let (tollgate, setup, work) = (Tollgate::on_sqlite(""), script(), script());
        let state = || {
            let mut found = BTreeMap::new();
            contents(&tollgate.path("work"), &mut found);
            found
        };
        tollgate.outside(&format!("set +e; {setup}")).await;
        let before = state();
        tollgate.run(&[], &work).finish().await.assert_success();
        let after = state();
        assert_ne!(before, after);

        let undone = tollgate.json(&["undo", "last", "--yes"]).await;
        assert_eq!(state(), before, "{undone}\n{setup}\n---\n{work}");
        let redone = tollgate.json(&["undo", undone["id"].as_str().unwrap(), "--yes"]).await;
        assert_eq!(state(), after, "{redone}\n{setup}\n---\n{work}");
        tollgate.outside("chmod -R u+rwX .").await;
    }
}
