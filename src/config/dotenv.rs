//! `.env` files as python-dotenv reads them, which is what agent frameworks use. The Rust crates for this
//! format differ from it on `$`, spaces and backslashes, all of which occur in keys.
//!
//! Two things differ on purpose. A blank variable counts as unset, as everywhere in Tollgate. And the line after a bad
//! one is read even if a quote joins the two, so that a key there is still hidden from the agent.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::environment::Environment;

/// What references may add to one variable, and to a whole file: about the kernel's limits. Without them, each line
/// could double the last, or repeat the longest.
const MAX_EXPANDED_VALUE: usize = 128 << 10;
const MAX_EXPANDED_FILE: usize = 2 << 20;

pub struct Entry {
    pub name: String,
    pub value: String,
    /// Where it stands in the file, without its comment.
    pub span: Range<usize>,
}

#[derive(Default)]
pub struct Dotenv {
    /// In order. Of two with one name, the later one counts.
    pub entries: Vec<Entry>,
    /// The number of the first line that was passed over, as python-dotenv does with a warning.
    pub bad_line: Option<usize>,
}

#[expect(clippy::expect_used, reason = "the patterns are constants, and the tests use each")]
pub fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a valid pattern")
}

/// `outer` has the variables that `${NAME}` may refer to.
pub fn parse(text: &str, outer: &Environment) -> Dotenv {
    static LINE: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r#"(?x)\A[^\S\n]*(?<entry>(?:export[^\S\n]+)?(?<name>'[^'\n]+'|[^'=\#\s][^=\#\s]*)[^\S\n]*
               (?:=(?:[^\S\n]*'(?<single>(?:\\(?s:.)|[^'\\])*)'
                     |[^\S\n]*"(?<double>(?:\\(?s:.)|[^"\\])*)"
                     |(?<bare>[^\S\n]*(?:[^'"\s][^\n]*)?)))?)?
               [^\S\n]*(?:\#[^\n]*)?(?:\n|\z)"#,
        )
    });
    static COMMENT: LazyLock<Regex> = LazyLock::new(|| pattern(r"\s+#.*"));
    static SINGLE_ESCAPE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\\([\\'])"));

    let (mut file, mut rest) = (Dotenv::default(), text);
    let mut variables = Variables { outer, earlier: HashMap::new(), room: MAX_EXPANDED_FILE };
    while !rest.is_empty() {
        let Some(line) = LINE.captures(rest) else {
            file.bad_line.get_or_insert_with(|| text[..text.len() - rest.len()].matches('\n').count() + 1);
            rest = rest.split_once('\n').map_or("", |(_, next)| next);
            continue;
        };
        let start = text.len() - rest.len() + line.name("entry").map_or(0, |entry| entry.start());
        rest = &rest[line[0].len()..];
        let (value, comment) = match (line.name("single"), line.name("double"), line.name("bare")) {
            (Some(text), ..) => (SINGLE_ESCAPE.replace_all(text.as_str(), "$1").into_owned(), 0),
            (_, Some(text), _) => (unescape(text.as_str()), 0),
            (.., Some(text)) => {
                let value = COMMENT.replace(text.as_str(), "").trim_end().to_owned();
                let comment = text.len() - value.len();
                (value.trim_start().to_owned(), comment)
            }
            _ => continue,
        };
        let name = line["name"].trim_matches('\'').to_owned();
        let (value, span) = (variables.expand(&value), start..start + line["entry"].len() - comment);
        variables.earlier.insert(name.clone(), value.clone());
        file.entries.push(Entry { name, value, span });
    }
    file
}

fn unescape(text: &str) -> String {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| pattern(r#"\\([\\'"abfnrtv])"#));
    let meaning = |escape: &Captures<'_>| match &escape[1] {
        "a" => "\x07".to_owned(),
        "b" => "\x08".to_owned(),
        "f" => "\x0c".to_owned(),
        "n" => "\n".to_owned(),
        "r" => "\r".to_owned(),
        "t" => "\t".to_owned(),
        "v" => "\x0b".to_owned(),
        other => other.to_owned(),
    };
    ESCAPE.replace_all(text, meaning).into_owned()
}

struct Variables<'a> {
    outer: &'a Environment,
    earlier: HashMap<String, String>,
    room: usize,
}

impl Variables<'_> {
    /// A reference for which there is no room stays as it is written.
    fn expand(&mut self, value: &str) -> String {
        static VARIABLE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\$\{([^}:]*)(?::-([^}]*))?\}"));
        let floor = self.room.saturating_sub(MAX_EXPANDED_VALUE);
        let value_of = |variable: &Captures<'_>| {
            let in_file = || self.earlier.get(&variable[1]).map(String::as_str);
            let known = self.outer.get(&variable[1]).or_else(in_file);
            let value = known.or(variable.get(2).map(|default| default.as_str())).unwrap_or_default();
            self.room = self.room.saturating_sub(value.len()).max(floor);
            if self.room > floor { value } else { &variable[0] }.to_owned()
        };
        VARIABLE.replace_all(value, value_of).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_env_files_as_python_dotenv_does() {
        let text = "# keys\n\nexport A=one two # note\nB = 'x#$y'\nC=\"l1\\nl2\nl3\" # note\nD=\nE\nF=${A}-${Z:-z}\nG=a#b$c";
        let file = parse(text, &Environment::default());
        let expected = [
            ("A", "one two", "export A=one two"),
            ("B", "x#$y", "B = 'x#$y'"),
            ("C", "l1\nl2\nl3", "C=\"l1\\nl2\nl3\""),
            ("D", "", "D="),
            ("F", "one two-z", "F=${A}-${Z:-z}"),
            ("G", "a#b$c", "G=a#b$c"),
        ];
        let found: Vec<_> =
            file.entries.iter().map(|it| (&*it.name, &*it.value, &text[it.span.clone()])).collect();
        assert_eq!((found, file.bad_line), (expected.to_vec(), None));
    }

    #[test]
    fn references_cannot_make_a_small_file_huge() {
        let text = format!("A={}\n{}", "a".repeat(100_000), "B=${A}\n".repeat(1000));
        let entries = parse(&text, &Environment::default()).entries;
        assert_eq!((entries[1].value.len(), &*entries[1000].value), (100_000, "${A}"));
        assert!(
            entries.iter().map(|entry| entry.value.len()).sum::<usize>() < text.len() + MAX_EXPANDED_FILE
        );
    }

    #[test]
    fn passes_over_a_bad_line() {
        let file = parse("A=1\nB=\"open\nC=3\n", &Environment::default());
        assert_eq!((file.entries.len(), file.bad_line), (2, Some(2)));
    }
}
