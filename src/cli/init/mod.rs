//! `tollgate init`.

mod survey;

use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::json;

use self::survey::Survey;
use super::output::Output;
use crate::base::files::make_private_directory;
use crate::config::{Options, preset};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tollgate init\n  tollgate init --preset github > github.toml")]
pub struct Args {
    /// Write nothing, and print this preset, to copy into a config
    #[arg(long, value_name = "NAME")]
    preset: Option<String>,
}

pub fn execute(args: Args, options: &Options, output: Output) -> Result<u8> {
    if let Some(name) = args.preset {
        let text = without_logins(&preset::text(&name.trim().to_lowercase(), &options.env)?);
        return output.show(&json!({"text": text}), |_| text.clone());
    }
    let usual = Options::usual_file();
    let path = options.path.as_ref().or(usual.as_ref());
    let path = path.context("there is no home directory; name the file with --config")?;
    let survey = Survey::take(&options.env);
    create(path, &draft(&survey))?;

    let presets: Vec<_> = survey.chosen.iter().map(|found| &found.preset).collect();
    output.show(&json!({"path": path.to_string_lossy(), "presets": presets}), |_| {
        let mut text = format!("Wrote {}\n", path.display());
        for found in &survey.chosen {
            text += &format!("  preset {}: {}\n", found.preset, found.why);
        }
        if !survey.has_provider {
            text += "  No model provider's key was found in the environment or in .env.\n";
        }
        let mut flags = String::new();
        if Some(path) != usual.as_ref() {
            flags += &format!(" --config {}", path.display());
        }
        if survey.needs_env_file {
            flags += " --env-file .env";
        }
        format!("{text}Next: `tollgate doctor{flags}`, then `tollgate run{flags} -- COMMAND`.")
    })
}

/// A preset takes a login only under `run`, and only if it is in use. A config would take it always.
fn without_logins(preset: &str) -> String {
    let paragraphs = preset.split("\n\n").map(|paragraph| {
        if !paragraph.contains("secret = { login") {
            return paragraph.to_owned();
        }
        let lines = paragraph.lines().map(|line| format!("# {}\n", line.trim_start_matches("# ")));
        lines.collect::<String>() + "# To use it, uncomment it and remove any other credential of that name."
    });
    paragraphs.collect::<Vec<_>>().join("\n\n")
}

fn create(path: &Path, text: &str) -> Result<()> {
    let cannot = || format!("cannot write {}", path.display());
    path.parent().map_or(Ok(()), make_private_directory).with_context(cannot)?;
    match std::fs::File::create_new(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{} exists, and is left as it is. To write another, add --config FILE", path.display())
        }
        file => file.and_then(|mut file| file.write_all(text.as_bytes())).with_context(cannot),
    }
}

fn draft(survey: &Survey) -> String {
    let line = |found: &survey::Found| format!("  \"{}\",  # {}\n", found.preset, found.why);
    let presets = if survey.chosen.is_empty() {
        "# Until presets are listed, `run` takes those of the model providers whose keys it finds.\n\
         # presets = [\"openai\"]\n"
            .to_owned()
    } else {
        let hint = if survey.has_provider { "" } else { "#  \"openai\",  # add your model provider\n" };
        format!(
            "# Each has the rules and the credential for one service; `tollgate init --preset NAME` prints it.\n\
             presets = [\n{}{hint}]\n",
            String::from_iter(survey.chosen.iter().map(line))
        )
    };
    include_str!("draft.toml").replace("# PRESETS\n", &presets)
}
