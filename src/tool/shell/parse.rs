//! Finding the commands of a script with tree-sitter's grammar for Bash.
//!
//! That parser does not recurse, can be stopped, and recovers from errors. It is more lenient than a shell, so a
//! script counts as plain only if every byte of it, the gaps between words included, is accounted for here.

use std::ops::ControlFlow;

use tree_sitter::{Node, ParseOptions, ParseState, Parser, Tree};

use super::program_name;

/// Of a script and of those that it hands to `eval` or `sh -c`, together.
const MAX_BYTES: usize = 128 * 1024;
const MAX_COMMANDS: usize = 1024;
/// The text of a substitution is in the outer command's words too, so this can be far more than the script's size.
const MAX_WORD_BYTES: usize = 1024 * 1024;
/// Of scripts and wrapped commands inside one another.
const MAX_DEPTH: usize = 8;
/// The grammar keeps open here-documents in a buffer of fixed size.
const MAX_HERE_DOCUMENTS: usize = 32;
/// The parser reports after each hundred steps.
const MAX_PROGRESS_REPORTS: usize = 1000;
/// The parser is given its input in pieces of this size, so that reading the same text again and again is counted.
const PIECE: usize = 256;
const MAX_PIECES: usize = 16 * 1024;

const SHELLS: [&str; 7] = ["sh", "bash", "zsh", "dash", "ksh", "ash", "fish"];
/// They run the rest of their arguments as a command.
const WRAPPERS: &str = "env sudo doas command builtin exec nohup nice ionice time timeout xargs setsid stdbuf watch \
    busybox coproc noglob nocorrect chroot flock strace";
/// They change what later words mean, or are keywords out of place.
const NOT_PLAIN: &str = "source . alias hash enable set shopt trap read mapfile readarray getopts let export declare \
    typeset local readonly unset if then elif else fi for while until do done case esac select function in";

pub struct Found {
    pub commands: Vec<Vec<String>>,
    pub is_plain: bool,
    pub is_opaque: bool,
}

#[derive(Clone)]
struct Word {
    text: String,
    is_literal: bool,
}

struct Finder {
    found: Found,
    bytes: usize,
    word_bytes: usize,
    pieces: usize,
    reports: usize,
}

pub fn commands_in(scripts: &[&str]) -> Found {
    let found = Found { commands: Vec::new(), is_plain: true, is_opaque: false };
    let mut finder = Finder { found, bytes: 0, word_bytes: 0, pieces: 0, reports: 0 };
    scripts.iter().for_each(|text| finder.script(text, 0));
    let mut found = finder.found;
    found.is_plain &= !found.is_opaque && !found.commands.is_empty();
    found
}

impl Finder {
    fn tree(&mut self, text: &str) -> Option<Tree> {
        // Each costs a parser, however short it is.
        self.bytes += text.len().max(64);
        if self.bytes > MAX_BYTES || text.matches("<<").count() > MAX_HERE_DOCUMENTS {
            return None;
        }
        // The grammar's C code passes characters to `isdigit`, which is defined only for bytes. To a shell, all that
        // is not ASCII is part of a word.
        let ascii: Vec<u8> =
            text.bytes().map(|it| if it.is_ascii() && it != 0 { it } else { b'_' }).collect();
        let mut parser = Parser::new();
        parser.set_language(&tree_sitter_bash::LANGUAGE.into()).ok()?;
        let (pieces, reports) = (&mut self.pieces, &mut self.reports);
        let mut read = |at: usize, _| {
            *pieces += 1;
            let rest = ascii.get(at..).filter(|_| *pieces <= MAX_PIECES).unwrap_or_default();
            &rest[..rest.len().min(PIECE)]
        };
        let mut progress = |_: &ParseState| {
            *reports += 1;
            if *reports > MAX_PROGRESS_REPORTS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let options = ParseOptions::new().progress_callback(&mut progress);
        let tree = parser.parse_with_options(&mut read, None, Some(options));
        tree.filter(|_| self.pieces <= MAX_PIECES)
    }

    fn is_full(&self) -> bool {
        self.found.commands.len() >= MAX_COMMANDS || self.word_bytes > MAX_WORD_BYTES
    }

    fn script(&mut self, text: &str, depth: usize) {
        let Some(tree) = (depth <= MAX_DEPTH).then(|| self.tree(text)).flatten() else {
            self.found.is_opaque = true;
            return;
        };
        self.found.is_opaque |= tree.root_node().has_error() || text.contains('\0');
        self.found.is_plain &= !text.contains(|c: char| c.is_control() && c != '\n' && c != '\t');
        // Each node comes with the words that the grammar takes for a part of its redirections.
        let mut pending = vec![(tree.root_node(), Vec::new())];
        let mut plain_up_to = 0;
        while let Some((node, mut strays)) = pending.pop() {
            let inner = children(node);
            let is_leaf = match node.kind() {
                "command" | "declaration_command" | "unset_command" => {
                    self.simple_command(&inner, std::mem::take(&mut strays), text, depth);
                    self.found.is_plain &= node.kind() == "command";
                    true
                }
                "&&" | "||" | "|" | ";" => true,
                "comment" => {
                    let before = text.get(..node.start_byte()).unwrap_or("?");
                    self.found.is_plain &= before.is_empty() || before.ends_with([' ', '\t', '\n']);
                    true
                }
                "program" | "list" | "pipeline" => false,
                "redirected_statement" => {
                    strays.splice(..0, inner.iter().flat_map(|it| words_after_target(*it)));
                    self.found.is_plain = false;
                    false
                }
                // The grammar does not look for backticks in these.
                "heredoc_body" | "expansion" if !is_quoted_document(node, text) => {
                    let quoted = source(node, text).split('`').skip(1).step_by(2);
                    quoted.for_each(|script| self.script(script, depth + 1));
                    self.found.is_plain = false;
                    false
                }
                // The words of a command have been checked with it.
                _ => {
                    self.found.is_plain &= node.end_byte() <= plain_up_to;
                    false
                }
            };
            if is_leaf && node.start_byte() >= plain_up_to {
                self.found.is_plain &= is_blank(text.get(plain_up_to..node.start_byte()));
                plain_up_to = node.end_byte();
            }
            if self.is_full() {
                self.found.is_opaque = true;
                return;
            }
            let heir = if node.kind() == "redirected_statement" { 0 } else { inner.len().saturating_sub(1) };
            for (index, child) in inner.into_iter().enumerate().rev() {
                pending.push((child, if index == heir { std::mem::take(&mut strays) } else { Vec::new() }));
            }
        }
        self.found.is_plain &= is_blank(text.get(plain_up_to..));
    }

    fn simple_command<'t>(&mut self, parts: &[Node<'t>], strays: Vec<Node<'t>>, text: &str, depth: usize) {
        let mut words: Vec<Word> = Vec::new();
        let mut end = None;
        for part in parts.iter().chain(&strays) {
            let gap =
                end.replace(part.end_byte()).map(|end| text.get(end..part.start_byte()).unwrap_or("\n"));
            let gap = gap.map_or(" ".into(), |gap| gap.replace("\\\n", ""));
            // Where the grammar and a shell disagree on where a word or a command ends.
            self.found.is_opaque |= gap.contains('\n') || source(*part, text).starts_with('\n');
            self.found.is_plain &= !gap.is_empty() && is_blank(Some(&gap));
            let is_prefix = words.is_empty() && part.kind() == "variable_assignment";
            if is_prefix || part.kind().ends_with("_redirect") {
                self.found.is_plain = false;
                continue;
            }
            let word = word(source(*part, text));
            self.found.is_plain &= word.is_literal;
            match words.last_mut().filter(|_| gap.is_empty()) {
                Some(last) => {
                    last.text += &word.text;
                    last.is_literal &= word.is_literal;
                }
                None => words.push(word),
            }
        }
        self.command(&words, depth);
    }

    fn command(&mut self, words: &[Word], depth: usize) {
        let Some((first, rest)) = words.split_first() else { return };
        if depth > MAX_DEPTH || self.is_full() {
            self.found.is_opaque = true;
            return;
        }
        self.word_bytes += words.iter().map(|word| word.text.len() + 1).sum::<usize>();
        self.found.commands.push(words.iter().map(|word| word.text.clone()).collect());
        let name = program_name(&first.text);
        // `$HOME/bin/tool` still names its program.
        let is_named = first.is_literal || (name != first.text && !name.contains(is_special));
        self.found.is_opaque |= !is_named;
        let is_among = |names: &str| names.split_whitespace().any(|it| it == name);
        if name == "eval" {
            self.inner_script(rest, depth);
        } else if SHELLS.contains(&name) {
            self.shell(rest, depth);
        } else if is_among(WRAPPERS) {
            self.wrapped(name, rest, depth);
        } else if name == "find" && rest.iter().any(|word| is_find_action(&word.text)) {
            for (at, _) in rest.iter().enumerate().filter(|(_, word)| is_find_action(&word.text)) {
                self.command(&rest[at + 1..], depth + 1);
            }
        } else {
            let sets_variable = name == "printf" && rest.first().is_some_and(|it| it.text.starts_with("-v"));
            self.found.is_plain &= !is_among(NOT_PLAIN) && !first.text.contains('=') && !sets_variable;
            return;
        }
        self.found.is_plain = false;
    }

    fn inner_script(&mut self, words: &[Word], depth: usize) {
        self.found.is_opaque |= words.iter().any(|word| !word.is_literal);
        self.script(&words.iter().map(|word| word.text.as_str()).collect::<Vec<_>>().join(" "), depth + 1);
    }

    fn shell(&mut self, arguments: &[Word], depth: usize) {
        let is_option = |word: &Word| word.text.starts_with('-');
        let gives_script =
            |word: &Word| is_option(word) && !word.text.starts_with("--") && word.text.contains('c');
        match arguments.iter().position(gives_script) {
            Some(at) => match arguments[at..].iter().find(|word| !is_option(word)) {
                Some(script) => self.inner_script(std::slice::from_ref(script), depth),
                None => self.found.is_opaque = true,
            },
            // It reads its commands from a pipe, unless it is given a file.
            None => {
                self.found.is_opaque |= arguments.first().is_none_or(|it| is_option(it) || !it.is_literal)
            }
        }
    }

    /// A word after an option may be its value or the command, so both are listed. Some wrappers take a path first.
    fn wrapped(&mut self, wrapper: &str, arguments: &[Word], depth: usize) {
        let (mut takes_path, mut follows_option) = (matches!(wrapper, "chroot" | "flock"), false);
        for (at, Word { text, .. }) in arguments.iter().enumerate() {
            let is_option = text.starts_with('-');
            let takes_variables = matches!(wrapper, "env" | "sudo") && !follows_option;
            let sets_variable = text.contains('=') && (takes_variables || !text.contains(' '));
            if !is_option && !sets_variable && !text.starts_with(|c: char| c.is_ascii_digit() || c == '{') {
                if text.contains(' ') {
                    self.inner_script(&arguments[at..=at], depth);
                } else {
                    self.command(&arguments[at..], depth + 1);
                }
                if !follows_option && !std::mem::take(&mut takes_path) {
                    return;
                }
            }
            follows_option = is_option;
        }
    }
}

fn is_find_action(word: &str) -> bool {
    matches!(word, "-exec" | "-execdir" | "-ok" | "-okdir")
}

fn children(node: Node<'_>) -> Vec<Node<'_>> {
    node.children(&mut node.walk()).collect()
}

fn source<'a>(node: Node<'_>, text: &'a str) -> &'a str {
    // A range that splits a character reads as an expansion, which is never plain.
    text.get(node.byte_range()).unwrap_or("$?")
}

/// In `git >log push`, the grammar takes `push` for a second target.
fn words_after_target(redirect: Node<'_>) -> Vec<Node<'_>> {
    let field = |name| redirect.children_by_field_name(name, &mut redirect.walk()).collect::<Vec<_>>();
    match redirect.kind() {
        "file_redirect" => field("destination").into_iter().skip(1).collect(),
        "heredoc_redirect" => field("argument"),
        _ => Vec::new(),
    }
}

/// Nothing is expanded in the body of `<<'EOF'`.
fn is_quoted_document(body: Node<'_>, text: &str) -> bool {
    let is_quoted =
        |it: &Node<'_>| it.kind() == "heredoc_start" && source(*it, text).contains(['\'', '"', '\\']);
    body.kind() == "heredoc_body" && body.parent().is_some_and(|it| children(it).iter().any(is_quoted))
}

fn is_blank(gap: Option<&str>) -> bool {
    gap.is_some_and(|gap| gap.replace("\\\n", "").chars().all(|c| matches!(c, ' ' | '\t' | '\n')))
}

/// Outside quotes, a shell does not take it as it stands.
fn is_special(c: char) -> bool {
    "$`*?[]{}()<>|&;!#'\" \t\n".contains(c)
}

fn word(written: &str) -> Word {
    match unquoted(written) {
        Some(text) => Word { text, is_literal: true },
        None => Word { text: written.to_owned(), is_literal: false },
    }
}

/// None if a shell would expand any of it.
fn unquoted(written: &str) -> Option<String> {
    if written.is_empty() || written.starts_with(['~', '=']) {
        return None;
    }
    let (mut text, mut quote) = (String::new(), None);
    let mut chars = written.chars();
    while let Some(c) = chars.next() {
        match (quote, c) {
            (Some(open), _) if c == open => quote = None,
            (Some('\''), _) => text.push(c),
            (_, '\\') => match chars.next()? {
                '\n' => {}
                next if quote.is_none() || "$`\"\\".contains(next) => text.push(next),
                next => text.extend(['\\', next]),
            },
            (Some(_), '$' | '`') => return None,
            (None, '\'' | '"') => quote = Some(c),
            (None, '~') if text.ends_with(['=', ':']) => return None,
            (None, _) if is_special(c) => return None,
            _ => text.push(c),
        }
    }
    quote.is_none().then_some(text)
}
