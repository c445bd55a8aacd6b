use std::fs;
use std::path::Path;

use super::undo::Undo;
use super::*;

fn run(checkpoints: &Checkpoints, root: &Path, id: &str, work: impl FnOnce()) {
    let project = Project { main: Some(root.into()), roots: vec![root.into()], ..Project::default() };
    let active = checkpoints.take(&project).unwrap().assign(id, Vec::new()).unwrap();
    work();
    active.finish(0).unwrap();
}

fn stored_bytes(state: &Path) -> u64 {
    let objects = fs::read_dir(state.join("checkpoints/objects")).unwrap();
    objects.map(|entry| entry.unwrap().metadata().unwrap().len()).sum()
}

#[test]
fn a_content_is_stored_once_and_the_oldest_runs_go_when_the_store_is_full() {
    let scratch = tempfile::tempdir().unwrap();
    let state = scratch.path().canonicalize().unwrap();
    let (checkpoints, root) = (Checkpoints::within(&state), state.join("project"));
    let version = |number: u8| vec![number; 100_000];
    fs::create_dir(&root).unwrap();
    ["a", "copy"].iter().for_each(|name| fs::write(root.join(name), version(0)).unwrap());
    for number in 1..=4 {
        // Records are ordered by the millisecond.
        let started = Timestamp::now();
        while Timestamp::now() == started {}
        run(&checkpoints, &root, &format!("run_{number}"), || {
            fs::write(root.join("a"), version(number)).unwrap()
        });
    }
    assert_eq!(stored_bytes(&state) / 100_000, 5);

    prune::prune(&Snapshots::open_alone(&checkpoints.0).unwrap().unwrap(), 450_000).unwrap();

    assert_eq!(stored_bytes(&state) / 100_000, 4);
    assert!(Undo::prepare(&checkpoints, "run_2", Vec::new()).is_err());
    for id in ["run_4", "run_3"] {
        Undo::prepare(&checkpoints, id, Vec::new()).unwrap().apply().unwrap();
    }
    assert_eq!(fs::read(root.join("a")).unwrap(), version(2));
}
