//! The git settings that an agent may leave behind. Scores of others name a command, so this lists the harmless.

use std::path::Path;

use super::config::Entry;
use crate::sandbox::project::Project;

/// `*` stands for any subsection or name.
#[rustfmt::skip]
const SAFE: &[&str] = &[
    "core.repositoryformatversion", "core.filemode", "core.bare", "core.logallrefupdates", "core.ignorecase",
    "core.precomposeunicode", "core.symlinks", "core.autocrlf", "core.eol", "core.safecrlf", "core.quotepath",
    "core.longpaths", "core.sparsecheckout", "core.sparsecheckoutcone", "core.untrackedcache", "core.commitgraph",
    "extensions.objectformat", "extensions.worktreeconfig", "extensions.refstorage", "extensions.relativeworktrees",
    "user.name", "user.email", "init.defaultbranch", "index.sparse", "commit.gpgsign", "tag.gpgsign",
    "pull.rebase", "pull.ff", "push.default", "push.autosetupremote", "fetch.prune", "merge.conflictstyle", "merge.ff",
    "rebase.autostash", "rebase.autosquash", "rebase.updaterefs", "rerere.enabled", "gc.auto", "maintenance.auto",
    "receive.denycurrentbranch", "receive.denynonfastforwards", "advice.*", "color.*", "color.*.*",
    "remote.*.fetch", "remote.*.push", "remote.*.tagopt", "remote.*.prune", "remote.*.mirror", "remote.*.promisor",
    "remote.*.partialclonefilter", "remote.*.gh-resolved", "submodule.active", "submodule.*.active", "submodule.*.branch",
    "lfs.repositoryformatversion", "lfs.*.access", "lfs.*.locksverify",
];

/// `git_directory` holds the file that the entry is in.
pub fn is_safe(entry: &Entry, git_directory: &Path, project: &Project) -> bool {
    match entry.parts() {
        ("core", None, "worktree") => project.holds_plainly(&git_directory.join(&entry.value)),
        ("remote" | "submodule", Some(_), "url" | "pushurl")
        | ("branch", Some(_), "remote" | "pushremote")
        | ("remote", None, "pushdefault") => is_safe_remote(&entry.value, project),
        ("branch", Some(_), name) => name != "mergeoptions",
        (section, middle, name) => {
            let start = if middle.is_some() { format!("{section}.*") } else { section.to_owned() };
            [name, "*"].iter().any(|end| SAFE.contains(&&*format!("{start}.{end}")))
        }
    }
}

/// A push to a local path runs the hooks there, so that must be where they are watched.
fn is_safe_remote(url: &str, project: &Project) -> bool {
    let path = url.strip_prefix("file://").unwrap_or(url);
    match path.split_once(':').filter(|(start, _)| !start.contains('/')) {
        _ if url.starts_with(['-', '~']) => false,
        Some((scheme, rest)) if rest.starts_with("//") => ["https", "http", "ssh", "git"].contains(&scheme),
        // `host:path` is SSH, and `name::address` runs a helper.
        Some((_, rest)) => !rest.starts_with(':'),
        None if path.starts_with('/') => project.holds_plainly(path.as_ref()),
        None => !path.contains(".."),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_settings_that_run_nothing_are_safe() {
        let project = Project { roots: vec!["/no/project".into()], ..Project::default() };
        let is_safe = |line: &str| {
            let (key, value) = line.split_once('=').unwrap();
            is_safe(&Entry { key: key.into(), value: value.into() }, "/no/project/.git".as_ref(), &project)
        };
        for line in [
            "branch.fix/a.b.remote=origin",
            "branch.main.merge=refs/heads/main",
            "remote.origin.url=https://example.com/a.git",
            "remote.origin.url=git@example.com:a.git",
            "remote.copy.url=/no/project/copy.git",
            "core.worktree=../sub",
            "user.name=A",
        ] {
            assert!(is_safe(line), "{line}");
        }
        for line in [
            "core.fsmonitor=./x",
            "core.x.filemode=true",
            "core.worktree=../..",
            "alias.st=!x",
            "include.path=x",
            "filter.a.clean=x",
            "branch.main.mergeoptions=-s x",
            "branch.main.remote=ext::sh x",
            "remote.origin.uploadpack=x",
            "remote.origin.url=/no/project/../other",
            "remote.origin.url=../other",
            "remote.origin.url=helper://x",
            "remote.origin.url=-oProxyCommand=x:y",
            "submodule.a.update=!x",
        ] {
            assert!(!is_safe(line), "{line}");
        }
    }
}
