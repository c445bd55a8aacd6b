//! Asking the user's git about files that an agent may have written.

pub mod config;
pub mod exclude;
pub mod filter_protocol;
pub mod history;
pub mod index;
pub mod private_config;
pub mod remotes;
pub mod safe_keys;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::runtime::Handle;

use self::history::{ObjectId, blob_ids};
use super::project::Project;
use crate::base::crypto::new_id;
use crate::base::{children, tasks};
use crate::config::secret::trusted_search_path;

const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const MAX_OUTPUT: u64 = 64 << 20;

#[derive(Clone)]
pub struct Git {
    /// None if there is none, or only one that the agent could replace.
    program: Option<PathBuf>,
    runtime: Handle,
}

impl Git {
    pub fn find(project: &Project) -> Self {
        let candidates = trusted_search_path().into_iter().chain(["/usr/bin".into()]);
        let mut real = candidates.filter_map(|directory| {
            Some(directory.join("git")).filter(|path| !project.holds(path))?.canonicalize().ok()
        });
        Self { program: real.find(|path| path.is_file() && !project.holds(path)), runtime: Handle::current() }
    }

    /// Each of these files as the repository's index has it, if it does.
    pub fn staged(&self, top: &Path, files: &[&Path]) -> Result<Vec<Option<Vec<u8>>>> {
        let name = |file: &&Path| match file.strip_prefix(top).map(|it| it.as_os_str().as_encoded_bytes()) {
            Ok(name) if !name.contains(&b'\n') => [b":0:", name, b"\n"].concat(),
            _ => b":0:\n".to_vec(),
        };
        self.objects(top, &Vec::from_iter(files.iter().map(name)))
    }

    /// Those of these blobs that the repository has.
    pub fn blobs(&self, top: &Path, ids: &BTreeSet<&ObjectId>) -> Result<BTreeMap<ObjectId, Vec<u8>>> {
        let found =
            self.objects(top, &Vec::from_iter(ids.iter().map(|id| format!("{id}\n").into_bytes())))?;
        let is_genuine = |(id, content): &(ObjectId, Vec<u8>)| blob_ids(content).contains(id);
        Ok(ids
            .iter()
            .zip(found)
            .filter_map(|(id, it)| Some(((*id).clone(), it?)))
            .filter(is_genuine)
            .collect())
    }

    /// The entries of a split index and of its shared part, as one index. git works on a copy in `scratch` and has an empty
    /// work tree, so it writes nowhere that an agent controls and has no file to run a filter on.
    pub fn join_index(&self, git_directory: &Path, split: &[u8], scratch: &Path) -> Result<Vec<u8>> {
        let own = scratch.join(new_id("index"));
        let (copy, empty) = (own.join("index"), own.join("empty"));
        let join = || {
            std::fs::create_dir_all(&empty).and_then(|()| std::fs::write(&copy, split))?;
            let words = [
                "-c",
                "core.hooksPath=/dev/null",
                "-c",
                "core.splitIndex=false",
                "update-index",
                "--no-split-index",
            ];
            let variables =
                [("GIT_DIR", git_directory), ("GIT_WORK_TREE", &*empty), ("GIT_INDEX_FILE", &*copy)];
            self.run_with(&variables, &empty, &words, &[])?;
            Ok(std::fs::read(&copy)?)
        };
        let joined = join();
        std::fs::remove_dir_all(&own).ok();
        joined
    }

    pub fn is_sparse(&self, top: &Path) -> bool {
        self.run(top, &["config", "--type=bool", "core.sparseCheckout"], &[]).is_ok_and(|it| it == b"true\n")
    }

    /// Each of `lines` names one.
    fn objects(&self, top: &Path, lines: &[Vec<u8>]) -> Result<Vec<Option<Vec<u8>>>> {
        if lines.is_empty() {
            return Ok(Vec::new());
        }
        let output = self.run(top, &["cat-file", "--batch=%(objectsize)"], &lines.concat())?;
        let mut rest = &output[..];
        let mut next = || {
            let (line, after) = rest.split_at(memchr::memchr(b'\n', rest)?);
            rest = after.get(1..)?;
            // The line is otherwise the name and "missing".
            let (content, after) = rest.split_at_checked(str::from_utf8(line).ok()?.parse().ok()?)?;
            rest = after.get(1..)?;
            Some(content.to_vec())
        };
        Ok(lines.iter().map(|_| next()).collect())
    }

    fn run(&self, directory: &Path, arguments: &[impl AsRef<OsStr>], input: &[u8]) -> Result<Vec<u8>> {
        self.run_with(&[], directory, arguments, input)
    }

    /// No command in a repository's config gets to run: there is no monitor, no pager and no fetching.
    fn run_with(
        &self,
        variables: &[(&str, &Path)],
        directory: &Path,
        arguments: &[impl AsRef<OsStr>],
        input: &[u8],
    ) -> Result<Vec<u8>> {
        let mut command = Command::new(self.program.as_ref().context("git is not installed")?);
        command.args(["--no-pager", "-c", "core.fsmonitor="]).args(arguments).current_dir(directory);
        command.env_clear().envs([("GIT_ALLOW_PROTOCOL", "none"), ("GIT_NO_LAZY_FETCH", "1")]);
        command.env("GIT_NO_REPLACE_OBJECTS", "1").envs(variables.iter().copied());
        command.envs(["HOME", "XDG_CONFIG_HOME"].iter().filter_map(|it| Some((it, std::env::var_os(it)?))));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let answer = async {
            let mut helper = children::spawn(&mut command)?;
            let (stdin, stdout) = (helper.child.stdin.take(), helper.child.stdout.take());
            let (mut stdin, stdout) = stdin.zip(stdout).context("git has no pipes")?;
            let (mut stdout, mut output) = (stdout.take(MAX_OUTPUT), Vec::new());
            let (_, read) =
                tokio::join!(async move { stdin.write_all(input).await }, stdout.read_to_end(&mut output));
            ensure!((read? as u64) < MAX_OUTPUT && helper.child.wait().await?.success(), "git failed");
            Ok(output)
        };
        let in_time = async { tokio::time::timeout(ANSWER_WITHIN, answer).await };
        tasks::run_blocking(|| self.runtime.block_on(in_time)).context("git does not answer")?
    }
}
