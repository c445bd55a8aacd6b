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

/// The lengths, rates and counts are in a file's first bytes or, in MP4, its `moov` box.
#[test]
fn a_recording_that_is_cut_short_or_has_extreme_numbers_is_read_without_a_panic() {
    const HEADER_BYTES: usize = 640;
    for seed in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds/recording")).unwrap() {
        let file = fs::read(seed.unwrap().path()).unwrap();
        let start = file.windows(4).position(|name| name == b"moov").unwrap_or(0);
        let file = &file[..file.len().min(start + 2 * HEADER_BYTES)];
        for at in start..file.len().min(start + HEADER_BYTES) {
            targets::recording::check(&file[..at]);
            for (byte, length) in [(0, 4), (0xFF, 1), (0xFF, 8)] {
                let mut edited = file.to_vec();
                edited[at..file.len().min(at + length)].fill(byte);
                targets::recording::check(&edited);
            }
        }
    }
}

#[test]
fn a_pack_that_is_cut_short_or_damaged_is_read_without_a_panic() {
    for seed in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds/git_pack")).unwrap() {
        let push = fs::read(seed.unwrap().path()).unwrap();
        assert_eq!(tollgate::tool::git_pack::rewritten(&push, true), Some(Vec::new()));
        for at in 0..push.len() {
            targets::git_pack::check(&push[..at]);
            for byte in [0, 0xFF] {
                let mut edited = push.clone();
                edited[at] = byte;
                targets::git_pack::check(&edited);
            }
        }
    }
}
