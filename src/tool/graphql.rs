//! The mutations in a GraphQL request. Queries are reads, and are no tool call.

use std::collections::HashSet;

use graphql_parser::query::{Definition, OperationDefinition, Selection, parse_query};
use serde_json::{Value, json};

use super::call::{ToolCall, ToolSource};
use crate::base::json::{field, one_or_many, parse_unambiguous};

/// The size limit for all the documents of a batch together.
const MAX_DOCUMENTS: usize = 1 << 20;
/// The memory that the parser's tree takes for one token.
const TOKEN_BYTES: usize = 256;
/// A request has at least one of these, even if its document is persisted.
const KEYS: [&str; 4] = ["query", "variables", "operationName", "extensions"];
/// Given one of these, a server may run the document that it has stored, whatever `query` says.
pub const STORED_DOCUMENT: [&str; 3] = ["documentId", "doc_id", "queryId"];

#[derive(Clone, Copy, PartialEq)]
pub enum PathKind {
    Endpoint,
    /// Some servers answer on every path below their endpoint, but `graphql` also names owners and folders.
    Below,
}

impl PathKind {
    /// None if this decoded path does not name GraphQL.
    pub fn of(path: &str) -> Option<Self> {
        let is_it =
            |segment: &str| ["graphql", "graphql.json"].iter().any(|it| segment.eq_ignore_ascii_case(it));
        let is_plain =
            !path.contains([';', '\\']) && !path.split('/').any(|segment| matches!(segment, "." | ".."));
        let mut segments = path.rsplit(['/', ';', '\\']).filter(|segment| !segment.is_empty());
        let from_end = segments.position(is_it)?;
        Some(if from_end == 0 || !is_plain { Self::Endpoint } else { Self::Below })
    }
}

/// The request in a body of the content type `kind`: null if it cannot be read, and None if it is something else.
pub fn request_in(body: &[u8], kind: &str, place: PathKind) -> Option<Value> {
    let has_key = |one: &Value| KEYS.iter().chain(&STORED_DOCUMENT).any(|key| field(one, key).is_some());
    let (request, could_be_one) = match parse_unambiguous(body) {
        Ok(json) => {
            let could_be_one = one_or_many(&json).iter().any(has_key);
            (json, could_be_one)
        }
        Err(_) if kind.starts_with("application/graphql") => {
            (json!({"query": String::from_utf8_lossy(body)}), true)
        }
        Err(_) => {
            (Value::Null, kind.contains("json") || matches!(body.trim_ascii_start(), [b'{' | b'[', ..]))
        }
    };
    (could_be_one || place == PathKind::Endpoint).then_some(request)
}

/// `request` is an object with `query` and `variables`, or a batch of them. One that cannot be read, such as a
/// persisted query, counts as a mutation with no `fields`, so that no condition on them can allow it.
pub fn mutations(server: &str, request: &Value) -> Vec<ToolCall> {
    let one = |(request, readable): (&Value, Option<&str>)| {
        let mut args = json!({"query": document(request), "variables": field(request, "variables")});
        match readable.and_then(mutated_fields) {
            Some(fields) if fields.is_empty() => return None,
            Some(fields) => args["fields"] = fields.into(),
            None => {}
        }
        Some(ToolCall::new("graphql.mutation", ToolSource::Http, server, args))
    };
    with_readable_documents(request).filter_map(one).collect()
}

/// About the memory that [`mutations`] takes, and a measure of its time.
pub fn parsed_size(request: &Value) -> usize {
    let in_name = |byte: u8| byte.is_ascii_alphanumeric() || !byte.is_ascii();
    let starts_token =
        |pair: &&[u8]| !(pair[1].is_ascii_whitespace() || in_name(pair[0]) && in_name(pair[1]));
    let size =
        |text: &str| text.len() + TOKEN_BYTES * text.as_bytes().windows(2).filter(starts_token).count();
    with_readable_documents(request).filter_map(|(_, text)| text).map(size).sum()
}

fn document(request: &Value) -> Option<&str> {
    field(request, "query").and_then(Value::as_str)
}

fn with_readable_documents(batch: &Value) -> impl Iterator<Item = (&Value, Option<&str>)> {
    one_or_many(batch).iter().scan(0, |total, request| {
        let text = document(request);
        *total += text.map_or(0, str::len);
        let names_stored =
            STORED_DOCUMENT.iter().any(|key| field(request, key).is_some_and(|id| !id.is_null()));
        Some((request, text.filter(|_| *total <= MAX_DOCUMENTS && !names_stored)))
    })
}

/// The top-level fields of every mutation in the document, whichever operation is chosen, by their real names.
fn mutated_fields(text: &str) -> Option<Vec<String>> {
    // Parsers differ on whether a bare carriage return ends a comment.
    if text.replace("\r\n", "").contains('\r') {
        return None;
    }
    // graphql-parser panics on a block string that is indented with a space of several bytes. Like such a space,
    // a `?` is valid only in strings and comments.
    let text = text.replace(|c: char| c.is_whitespace() && !c.is_ascii(), "?");
    let definitions = parse_query::<&str>(&text).ok()?.definitions;
    let mut waiting: Vec<&Selection<'_, &str>> = Vec::new();
    let mut fragments = std::collections::HashMap::<&str, Vec<_>>::new();
    for definition in &definitions {
        match definition {
            Definition::Operation(OperationDefinition::Mutation(mutation)) => {
                waiting.extend(&mutation.selection_set.items)
            }
            Definition::Fragment(fragment) => {
                fragments.entry(fragment.name).or_default().extend(&fragment.selection_set.items)
            }
            Definition::Operation(_) => {}
        }
    }
    let (mut fields, mut spread) = (Vec::new(), HashSet::new());
    while let Some(selection) = waiting.pop() {
        match selection {
            Selection::Field(field) => fields.push(field.name.to_owned()),
            Selection::InlineFragment(inline) => waiting.extend(&inline.selection_set.items),
            Selection::FragmentSpread(named) if spread.insert(named.fragment_name) => {
                waiting.extend(fragments.get(named.fragment_name)?)
            }
            Selection::FragmentSpread(_) => {}
        }
    }
    fields.sort_unstable();
    fields.dedup();
    Some(fields)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fields(request: Value) -> Vec<Value> {
        mutations("s", &request).into_iter().map(|call| call.args["fields"].clone()).collect()
    }

    #[test]
    fn a_path_that_could_lead_back_to_the_endpoint_is_the_endpoint() {
        for path in ["/api/GraphQL/", "/graphql/v1/..", "/graphql;v=1"] {
            assert!(PathKind::of(path) == Some(PathKind::Endpoint), "{path}");
        }
    }

    #[test]
    fn reads_are_no_tool_call() {
        for query in
            ["{ viewer { login } }", "query Q { search(q: \"mutation { x }\") { id } } # mutation { y }"]
        {
            assert_eq!(fields(json!({"query": query})), [] as [Value; 0]);
        }
    }

    #[test]
    fn aliases_fragments_and_batches_hide_no_field() {
        let query = "query A { a } mutation B { harmless: deleteRepo { id } ...F } fragment F on Mutation { ... { addStar } ...F }";
        assert_eq!(
            fields(json!([{"query": "{a}"}, {"Query": query, "operationName": "A"}])),
            [json!(["addStar", "deleteRepo"])]
        );
    }

    #[test]
    fn a_block_string_may_be_indented_with_any_space() {
        for space in ['\u{85}', '\u{a0}', '\u{2028}', '\u{3000}'] {
            let query = format!("mutation {{ a(text: \"\"\"\n x\n{space}y\n{space}\n z\"\"\") }}");
            assert_eq!(fields(json!({"query": query})), [json!(["a"])]);
        }
    }

    #[test]
    fn a_batch_is_read_only_as_far_as_one_document_would_be() {
        let read = json!({"query": format!("{{a b}}{}", " ".repeat(400 << 10))});
        let batch = json!([read, read, read]);
        assert_eq!(parsed_size(&batch), 2 * ((400 << 10) + 5 + 3 * TOKEN_BYTES));
        assert_eq!(fields(batch), [Value::Null]);
    }

    #[test]
    fn what_cannot_be_read_is_a_mutation_with_unknown_fields() {
        let deep = format!("{}{}", "{a".repeat(100_000), "}".repeat(100_000));
        for request in [
            json!({"id": "abc"}),
            json!({"query": "mutation {"}),
            json!({"query": "{a} #\rmutation {b}"}),
            json!({"query": deep}),
        ] {
            assert_eq!(fields(request), [Value::Null]);
        }
    }
}
