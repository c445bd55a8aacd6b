//! Lists `config/presets/*.toml` for embedding, so that a new preset is one new file.

use std::fmt::Write;
use std::path::Path;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=config/presets");
    let mut names = Vec::new();
    for entry in std::fs::read_dir("config/presets")? {
        names.extend(entry?.file_name().to_string_lossy().strip_suffix(".toml").map(str::to_owned));
    }
    names.sort();
    let mut list = String::from("&[");
    for name in names {
        let path = format!("/config/presets/{name}.toml");
        write!(list, "({name:?}, include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), {path:?}))),")?;
    }
    Ok(std::fs::write(Path::new(&std::env::var("OUT_DIR")?).join("presets.rs"), list + "]")?)
}
