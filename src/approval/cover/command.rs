//! The prefixes of a script's commands, such as `cargo test`.
//!
//! A prefix says what is run, and leaves only its operands open. That does not hold for a program that runs its
//! arguments, or whose operands are the danger. A script with one of those has no prefixes.

use crate::tool::shell::{Script, program_name};

/// Interpreters, wrappers, and programs that destroy or send whatever they are given.
const NO_PREFIX: &str = ". alias ash awk bash builtin bunx busybox chgrp chmod chown chroot command cp csh curl dash dd \
    deno doas env eval exec expect export fd find fish flock gawk gdb install ionice java kill killall ksh ln lua mkfs mv \
    mysql nc ncat nice node nodejs nohup npx nsenter osascript parallel perl php pipx pkexec pkill pnpx powershell psql \
    pwsh pypy python rm rmdir rsync ruby scp screen script sed setsid sftp sh shred socat source sqlite ssh stdbuf \
    strace su sudo tar taskset tclsh tcsh tee time timeout tmux trap truncate tsx unlink unshare uvx vi vim watch wget \
    xargs zsh";
/// The same, among subcommands.
const NO_PREFIX_AFTER: &str = "api bisect c clean config create delete destroy dlx e explore filter-branch foreach init \
    prune remove reset run shell submodule x";
/// Options that name a program to run.
const RUNS_PROGRAM: &str = "config eval exec extcmd hostname-bin ldflags node-options open-files-in-pager pre \
    receive-pack script-shell toolexec upload-pack vettool";
/// Their operands are more targets, or variables that replace a recipe's commands.
const TASK_RUNNERS: &str = "gmake just make rake task";
/// These have no subcommands.
const ONE_WORD: &str = "black cat cd diff echo eslint grep head jest ls mkdir mypy prettier pwd pytest rg tail touch tsc \
    vitest wc which";
/// These have subcommands on two levels.
const THREE_WORDS: &str = "aws az docker gcloud gh glab kubectl podman";

/// None unless the script is plain and each of its commands has a prefix.
pub fn prefixes(script: &Script) -> Option<Vec<String>> {
    if !script.is_plain || script.is_opaque {
        return None;
    }
    let prefix = |command: &Vec<String>| {
        let words: Vec<_> = command.iter().map(String::as_str).collect();
        let prefix = words.get(..length(&words)?)?;
        (prefix.iter().all(|word| is_name(word) || *word == "-m") && !does_more(&words))
            .then(|| prefix.join(" "))
    };
    script.commands.iter().map(prefix).collect()
}

/// How many words say what the command does.
fn length(words: &[&str]) -> Option<usize> {
    match words {
        // These run a tool of the project's, which must have a prefix itself.
        ["python" | "python3", "-m", tool @ ..]
        | ["uv" | "poetry" | "pipenv", "run", tool @ ..]
        | ["bundle", "exec", tool @ ..] => Some(2 + direct_length(tool)?),
        ["npm" | "pnpm" | "yarn" | "bun", "run", script, ..] => is_narrow(script).then_some(3),
        _ => direct_length(words),
    }
}

fn direct_length(words: &[&str]) -> Option<usize> {
    let length = match *words.first()? {
        program if is_among(program, ONE_WORD) => 1,
        program if is_among(program_name(program), THREE_WORDS) => 3,
        _ => 2,
    };
    let prefix = words.get(..length)?;
    // As in `gh pr create`.
    let is_open = |(at, word): (usize, &&str)| {
        at > 0 && is_among(word, NO_PREFIX_AFTER) && (at, *word) != (2, "create")
    };
    (prefix.iter().all(|word| is_narrow(word)) && !prefix.iter().enumerate().any(is_open)).then_some(length)
}

fn is_narrow(word: &str) -> bool {
    let name = program_name(word).to_lowercase();
    // Also with a version, as in `python3.12`.
    let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    is_name(word) && !is_among(&name, NO_PREFIX) && !is_among(unversioned, NO_PREFIX)
}

fn is_name(word: &str) -> bool {
    !word.is_empty()
        && !word.starts_with('-')
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:".contains(c))
}

/// Whether the words after a prefix make the command do something that the prefix does not say.
fn does_more(words: &[&str]) -> bool {
    let [program, _, rest @ ..] = words else { return names_program(words) };
    let is_harmless = |word: &&str| {
        word.strip_prefix('-')
            .is_some_and(|letters| letters.chars().all(|c| c.is_ascii_digit() || "jks".contains(c)))
    };
    match program_name(program) {
        name if is_among(name, TASK_RUNNERS) => !rest.iter().all(is_harmless),
        // With this, `git log` writes any text to any file.
        "git" if rest.iter().any(|word| word.starts_with("--output")) => true,
        _ => names_program(words),
    }
}

fn names_program(words: &[&str]) -> bool {
    let mut options = words.iter().filter(|word| word.starts_with('-'));
    let is_git = words.first().is_some_and(|program| program_name(program) == "git");
    options.any(|option| {
        let name = option.trim_start_matches('-').split('=').next().unwrap_or_default();
        // git takes an abbreviation of a long option, and has short ones for `rebase`, `clone` and `grep`.
        let is_gits = || match words.get(1) {
            _ if option.starts_with("--") => {
                !name.is_empty() && RUNS_PROGRAM.split_whitespace().any(|long| long.starts_with(name))
            }
            Some(&("rebase" | "difftool")) => name.contains('x'),
            Some(&"clone") => name.contains(['u', 'c']),
            Some(&"grep") => name.contains('O'),
            _ => false,
        };
        is_among(name, RUNS_PROGRAM) || (is_git && is_gits())
    })
}

fn is_among(word: &str, words: &str) -> bool {
    words.split_whitespace().any(|one| one == word)
}
