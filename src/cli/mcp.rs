//! `tollgate mcp`.

use std::ffi::OsString;

use anyhow::Result;

use crate::config::Options;
use crate::launch::Boundary;
use crate::launch::mcp::{self, Server};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tollgate mcp --name files -- npx @modelcontextprotocol/server-filesystem ."
)]
pub struct Args {
    /// What rules, pins and records call this server
    #[arg(long, value_name = "SERVER", value_parser = name)]
    name: String,
    /// Give the server this variable although it looks like a secret
    #[arg(long, value_name = "VAR", value_delimiter = ',')]
    pass_env: Vec<String>,
    #[command(flatten)]
    boundary: Boundary,
    /// The server's command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

fn name(text: &str) -> Result<String, &'static str> {
    if (1..=200).contains(&text.chars().count()) { Ok(text.into()) } else { Err("give 1 to 200 characters") }
}

pub async fn execute(Args { name, pass_env, boundary, command }: Args, options: Options) -> Result<u8> {
    mcp::run(Server { name, pass_env, boundary, command }, options, super::user()).await
}
