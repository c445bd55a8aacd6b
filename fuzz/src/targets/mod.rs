//! Each target gives one input to a parser, and panics if a property of the result does not hold.

mod batch;
mod compressed;
mod cuts;
mod dotenv;
mod eventstream;
mod fields;
mod git;
mod git_files;
pub mod git_pack;
mod glob;
mod graphql;
mod host;
mod issued;
mod json;
mod mcp;
mod models;
mod path;
pub mod recording;
mod reply_tools;
mod request;
mod scrub;
mod secret_files;
mod shell;
mod sniff;
mod sse;
mod terminal;
mod text;
mod usage;

pub type Check = fn(&[u8]);

/// Each has a directory of its name in `seeds/`.
pub const ALL: &[(&str, Check)] = &[
    ("batch", batch::check),
    ("compressed", compressed::check),
    ("dotenv", dotenv::check),
    ("eventstream", eventstream::check),
    ("fields", fields::check),
    ("git", git::check),
    ("git_files", git_files::check),
    ("git_pack", git_pack::check),
    ("glob", glob::check),
    ("graphql", graphql::check),
    ("host", host::check),
    ("issued", issued::check),
    ("json", json::check),
    ("mcp", mcp::check),
    ("path", path::check),
    ("recording", recording::check),
    ("reply_tools", reply_tools::check),
    ("request", request::check),
    ("scrub", scrub::check),
    ("secret_files", secret_files::check),
    ("shell", shell::check),
    ("sniff", sniff::check),
    ("sse", sse::check),
    ("terminal", terminal::check),
    ("text", text::check),
    ("usage", usage::check),
];
