//! Feeds libFuzzer's inputs to the target that `FUZZ_TARGET` names.

#![no_main]

mod targets;

use std::sync::LazyLock;

static CHECK: LazyLock<targets::Check> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET names a target");
    targets::ALL.iter().find(|(name, _)| *name == wanted).expect("FUZZ_TARGET names a known target").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| CHECK(input));
