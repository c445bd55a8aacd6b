//! Commands that change nothing and start no other program.
//!
//! Where a program has any option that does, its harmless options are listed. A list of the harmful ones would miss
//! abbreviations, and whatever the next release adds.

/// No argument makes these write or run anything.
const ALWAYS: &str = "ls pwd cd cat head tail wc echo true false whoami id uname basename dirname realpath readlink \
    stat du df nl tr cut grep egrep fgrep cmp comm which seq rev tac sha256sum md5sum";

const FIND: &str = "-name -iname -path -ipath -regex -iregex -type -maxdepth -mindepth -size -empty -newer -mtime -mmin \
    -perm -user -not -and -or -a -o -prune -print -print0 -ls -L";

/// Letters, and long options.
type Options = (&'static str, &'static str);

const SORT: Options = ("bdfghiMnrsuVkt", "reverse unique numeric-sort human-numeric-sort key");
const RG: Options = (
    "ABCcEeFgHhIiLlmNnoPqSsTtUuvwx",
    "files files-with-matches count line-number ignore-case smart-case fixed-strings word-regexp glob type hidden \
     no-heading no-ignore context max-count max-depth color json only-matching",
);
const GIT_READS: Options = (
    "MUbnpsuwz",
    "short branch porcelain oneline graph decorate all stat shortstat numstat name-only name-status cached staged \
     patch no-patch unified color no-color max-count since until author grep reverse no-merges first-parent follow \
     abbrev-ref show-toplevel verify others exclude-standard untracked-files no-ext-diff",
);
const GIT_LISTS: Options = ("arv", "all remotes verbose show-current");

pub fn holds(commands: &[Vec<String>], has_directory: bool) -> bool {
    // Git runs what a repository's config names, and any directory of a clone can be dressed up as a repository.
    let moves = has_directory || commands.iter().any(|words| words.first().is_some_and(|name| name == "cd"));
    commands.iter().all(|words| {
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        match words.as_slice() {
            ["git", "--no-pager", rest @ ..] | ["git", rest @ ..] => !moves && git(rest),
            ["find", rest @ ..] => {
                rest.iter().all(|word| !word.starts_with('-') || is_number(&word[1..]) || has(FIND, word))
            }
            ["sort", rest @ ..] => has_only(SORT, rest),
            ["rg", rest @ ..] => has_only(RG, rest),
            // Its second file is one to write.
            ["uniq", rest @ ..] => rest.iter().all(|word| matches!(*word, "-c" | "-d" | "-u" | "-i")),
            ["sed", "-n", lines, files @ ..] => {
                lines.strip_suffix('p').is_some_and(|range| range.split(',').all(is_number))
                    && files.iter().all(|file| !file.starts_with('-'))
            }
            ["date"] => true,
            [name, ..] => has(ALWAYS, name),
            [] => false,
        }
    })
}

fn git(words: &[&str]) -> bool {
    match words {
        ["status" | "log" | "diff" | "show" | "blame" | "ls-files" | "rev-parse", rest @ ..] => {
            has_only(GIT_READS, rest)
        }
        // Given a name, these create it.
        ["branch" | "remote", rest @ ..] => {
            rest.iter().all(|word| word.starts_with('-')) && has_only(GIT_LISTS, rest)
        }
        ["tag"] => true,
        _ => false,
    }
}

/// Words after `--` are checked too, since that may be the value of an option.
fn has_only((letters, long): Options, words: &[&str]) -> bool {
    words.iter().all(|word| match (word.strip_prefix("--"), word.strip_prefix('-')) {
        (Some(name), _) => name.is_empty() || has(long, name.split('=').next().unwrap_or(name)),
        (None, Some(cluster)) => cluster.chars().all(|c| c.is_ascii_digit() || letters.contains(c)),
        (None, None) => true,
    })
}

fn has(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}
