//! A rule's `when`: a CEL expression, checked when the config is read.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use cel::common::ast::{EntryExpr, Expr, LiteralValue};
use cel::{Context, Env, Program};

use crate::base::json::folded;
use crate::base::text::did_you_mean;

const MAX_LENGTH: usize = 8192;

/// Everything that a condition can see, apart from `args`.
const FIELDS: [&str; 20] = [
    "request.method",
    "request.host",
    "request.port",
    "request.path",
    "request.query",
    "request.headers",
    "request.json",
    "request.form",
    "request.metered",
    "tool.name",
    "tool.source",
    "tool.server",
    "shell.commands",
    "shell.plain",
    "shell.read_only",
    "run.profile",
    "run.owner",
    "run.contained",
    "run.marks",
    "run.spent_usd",
];

const FUNCTIONS: &str = "size contains startsWith endsWith matches int uint double string bytes bool type dyn timestamp \
    duration getFullYear getMonth getDate getDayOfYear getDayOfMonth getDayOfWeek getHours getMinutes getSeconds \
    getMilliseconds charAt indexOf lastIndexOf lowerAscii upperAscii replace split substring trim join format reverse";

static LANGUAGE: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    // Only a second registration could fail.
    env.add_extension(cel::extensions::strings).ok();
    Arc::new(env)
});

pub struct Condition {
    source: String,
    program: Program,
    /// The fields that it reads, so that a body is buffered only for a rule that looks at it.
    reads: Vec<&'static str>,
    /// The keys that it looks up in a body or in arguments.
    keys: Vec<String>,
    form_fields: Option<Vec<String>>,
}

#[derive(Default)]
struct Names {
    fields: Vec<&'static str>,
    keys: Vec<String>,
    /// One for each use of `request.form` that names a field.
    form_fields: Vec<String>,
}

impl Names {
    fn add_key(&mut self, holder: &Expr, key: &str) {
        let is_request = |expr: &Expr| matches!(expr, Expr::Ident(root) if root == "request");
        if matches!(holder, Expr::Select(it) if it.field == "form" && is_request(&it.operand.expr)) {
            self.form_fields.push(key.to_owned());
        }
        self.keys.push(key.to_owned());
    }
}

impl Condition {
    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn reads(&self, field: &str) -> bool {
        self.reads.contains(&field)
    }

    pub fn reads_marks(&self) -> bool {
        self.reads("run.marks")
    }

    /// Whether it depends on what the run has read or spent so far.
    pub fn reads_progress(&self) -> bool {
        self.reads_marks() || self.reads("run.spent_usd")
    }

    pub fn reads_shell(&self) -> bool {
        self.reads.iter().any(|field| field.starts_with("shell."))
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.source.contains(word)
    }

    /// Whether this is a key that the condition looks up, but in another letter case. It would miss that key,
    /// and a server written in Go would not.
    pub fn is_lookalike(&self, key: &str) -> bool {
        let is_like = |own: &String| {
            if key.is_ascii() { own.eq_ignore_ascii_case(key) } else { folded(own) == folded(key) }
        };
        self.keys.iter().any(is_like) && !self.keys.iter().any(|own| own == key)
    }

    /// The fields of `request.form` that it reads. None if it could read any, as in a loop.
    pub fn form_fields(&self) -> Option<&[String]> {
        self.form_fields.as_deref()
    }

    pub fn fields(&self) -> &[&'static str] {
        &self.reads
    }

    pub fn evaluate(&self, variables: Vec<(&str, cel::Value)>) -> Result<bool, String> {
        let mut context = Context::with_env(LANGUAGE.clone());
        for (name, value) in variables {
            context.add_variable_from_value(name, value);
        }
        // The operands come from an agent, and a fault in the interpreter must not pass for an answer.
        let execute = std::panic::AssertUnwindSafe(|| self.program.execute(&context));
        match std::panic::catch_unwind(execute) {
            Ok(Ok(cel::Value::Bool(holds))) => Ok(holds),
            Ok(Ok(_)) => Err("it gave neither true nor false".into()),
            Ok(Err(error)) => Err(error.to_string()),
            Err(_) => Err("the interpreter failed".into()),
        }
    }
}

impl FromStr for Condition {
    type Err = String;

    fn from_str(source: &str) -> Result<Self, String> {
        if source.len() > MAX_LENGTH {
            return Err(format!("`when` is longer than {MAX_LENGTH} bytes"));
        }
        let program =
            LANGUAGE.compile(source).map_err(|error| format!("`when` is not valid CEL: {error}"))?;
        let mut names = Names::default();
        collect_reads(&program.expression().expr, &mut Vec::new(), &mut names)?;
        let Names { fields: mut reads, keys, form_fields } = names;
        let form_uses = reads.iter().filter(|field| **field == "request.form").count();
        let form_fields = (form_uses == form_fields.len()).then_some(form_fields);
        reads.sort_unstable();
        reads.dedup();
        Ok(Self { source: source.to_owned(), program, reads, keys, form_fields })
    }
}

impl fmt::Debug for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}

/// Walks the expression. A misspelt name is an error here, because later it would only ever fail to evaluate.
fn collect_reads<'a>(expr: &'a Expr, bound: &mut Vec<&'a str>, reads: &mut Names) -> Result<(), String> {
    const TYPES: [&str; 10] =
        ["int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type", "type"];
    let is_root = |name: &str| ["request", "tool", "shell", "run"].contains(&name) && !bound.contains(&name);
    let children: Vec<&Expr> =
        match expr {
            Expr::Select(select) => match &select.operand.expr {
                Expr::Ident(root) if is_root(root) => {
                    let name = format!("{root}.{}", select.field);
                    let field = FIELDS.iter().find(|field| **field == name);
                    reads.fields.push(field.ok_or_else(|| {
                        format!("`when` cannot see `{name}`.{}", did_you_mean(&name, FIELDS))
                    })?);
                    vec![]
                }
                operand => {
                    reads.add_key(operand, &select.field);
                    vec![operand]
                }
            },
            Expr::Ident(name) if is_root(name) => {
                reads.fields.extend(FIELDS.iter().filter(|field| field.starts_with(name.as_str())));
                vec![]
            }
            Expr::Ident(name) if name == "args" => {
                reads.fields.push("args");
                vec![]
            }
            Expr::Ident(name) if bound.contains(&name.as_str()) || TYPES.contains(&name.as_str()) => vec![],
            Expr::Ident(name) => {
                return Err(format!("`when` cannot see `{name}`; it has request, tool, args, shell and run"));
            }
            Expr::Call(call) => {
                let name = call.func_name.as_str();
                if name.starts_with(char::is_alphabetic)
                    && !FUNCTIONS.split_whitespace().any(|known| known == name)
                {
                    return Err(format!(
                        "`when` has no function `{name}`.{}",
                        did_you_mean(name, FUNCTIONS.split_whitespace())
                    ));
                }
                if let ("@in", [key, holder]) | ("_[_]", [holder, key]) = (name, call.args.as_slice())
                    && let Expr::Literal(LiteralValue::String(key)) = &key.expr
                {
                    reads.add_key(&holder.expr, key.inner());
                }
                call.target.as_deref().into_iter().chain(&call.args).map(|e| &e.expr).collect()
            }
            Expr::List(list) => list.elements.iter().map(|element| &element.expr).collect(),
            Expr::Map(map) => (map.entries.iter())
                .flat_map(|entry| match &entry.expr {
                    EntryExpr::MapEntry(entry) => vec![&entry.key.expr, &entry.value.expr],
                    EntryExpr::StructField(field) => vec![&field.value.expr],
                })
                .collect(),
            Expr::Comprehension(each) => {
                collect_reads(&each.iter_range.expr, bound, reads)?;
                let mut inner = bound.clone();
                inner.extend(
                    [&each.iter_var, &each.accu_var].into_iter().chain(&each.iter_var2).map(String::as_str),
                );
                let parts = [&each.accu_init, &each.loop_cond, &each.loop_step, &each.result];
                return parts.into_iter().try_for_each(|part| collect_reads(&part.expr, &mut inner, reads));
            }
            Expr::Struct(_) => return Err("`when` cannot build messages".into()),
            Expr::Literal(_) | Expr::Unspecified => vec![],
        };
    children.into_iter().try_for_each(|child| collect_reads(child, bound, reads))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knows_what_it_reads() {
        let reads = |source: &str| source.parse::<Condition>().unwrap().reads;
        assert_eq!(
            reads("request.json.items.exists(i, i.n > 1) && 'x' in run.marks"),
            ["request.json", "run.marks"]
        );
        assert!(reads("request['json'].a == 1").contains(&"request.json"));
    }

    #[test]
    fn a_misspelt_name_is_an_error() {
        let error = "request.mthod == 'GET'".parse::<Condition>().unwrap_err();
        assert!(error.contains("Did you mean `request.method`?"), "{error}");
        assert!("request.path.startswith('/')".parse::<Condition>().unwrap_err().contains("`startsWith`?"));
        assert!("reqest.method == 'GET'".parse::<Condition>().is_err());
    }
}
