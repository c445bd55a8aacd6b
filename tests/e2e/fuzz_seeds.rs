//! The fuzz targets on their seeds, so that they keep compiling and holding between two runs of `scripts/fuzz`.

#[path = "../../fuzz/src/targets/mod.rs"]
mod targets;

use std::fs;
use std::path::Path;

#[test]
fn every_target_holds_on_its_seeds() {
    let seeds = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds");
    assert_eq!(fs::read_dir(&seeds).unwrap().count(), targets::ALL.len());
    for (name, check) in targets::ALL {
        for seed in fs::read_dir(seeds.join(name)).unwrap().map(|entry| entry.unwrap().path()) {
            println!("{}", seed.display());
            check(&fs::read(seed).unwrap());
        }
    }
}
