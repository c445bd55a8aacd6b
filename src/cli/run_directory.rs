//! The files that hand a run to an agent in a container: its variables, and the roots that they name.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::base::files::make_private_directory;
use crate::run::variables::Variables;
use crate::tls::{self, TrustFiles};

/// The directory of `runs create --dir`.
pub struct RunDirectory {
    path: PathBuf,
    /// Where the agent sees it.
    mount_path: PathBuf,
}

impl RunDirectory {
    /// The agent gets all that is in it, so it may hold nothing but the files of an earlier run.
    pub fn prepare(path: &Path, mount_path: Option<PathBuf>) -> Result<Self> {
        let mount_path = mount_path.map_or_else(|| std::path::absolute(path), Ok)?;
        ensure!(mount_path.is_absolute(), "--mount-path must be absolute");
        env_file(&TrustFiles::within(&mount_path).variables())?;

        make_private_directory(path).with_context(|| format!("cannot make {}", path.display()))?;
        let TrustFiles { ca, bundle, wgetrc } = TrustFiles::within(path);
        let own = [ca, bundle, wgetrc, path.join("env")];
        for entry in std::fs::read_dir(path)? {
            let found = entry?.path();
            ensure!(
                own.contains(&found) && found.is_file(),
                "the agent gets this directory, and {} is in it; name a new one",
                found.display()
            );
        }
        Ok(Self { path: path.to_owned(), mount_path })
    }

    pub fn write(&self, mut variables: Variables, certificates: &str) -> Result<()> {
        let files = TrustFiles::within(&self.mount_path);
        variables.extend(files.variables());
        let env = (Path::new("env"), env_file(&variables)?);
        for (seen_as, text) in tls::contents(certificates, &files).into_iter().chain([env]) {
            let path = self.path.join(seen_as.file_name().unwrap_or_default());
            tls::replace(&path, &text).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

/// `NAME=value` lines, which a shell and the readers of env files take alike. Only a value that a shell would
/// misread is quoted, since `docker run --env-file` keeps quotes.
pub fn env_file(variables: &Variables) -> Result<String> {
    let is_made_of =
        |text: &str, more: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || more.contains(c));
    let line = |(name, value): (&String, &String)| {
        ensure!(
            is_made_of(name, "_") && name.starts_with(|c: char| !c.is_ascii_digit()),
            "a shell cannot set the variable {name:?}"
        );
        ensure!(
            !value.contains(|c: char| c == '\'' || c.is_control()),
            "the value of {name} has a quote or a control character, which an env file cannot hold"
        );
        let quote = if is_made_of(value, "_-.,:/@%+=[]") { "" } else { "'" };
        Ok(format!("{name}={quote}{value}{quote}\n"))
    };
    variables.iter().map(line).collect()
}
