//! `tollgate completions`.

use anyhow::Result;
use clap_complete::Shell;

use super::output::print;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(tollgate completions bash)")]
pub struct Args {
    shell: Shell,
}

pub fn execute(Args { shell }: Args) -> Result<u8> {
    // The generators would offer the hidden commands too.
    let whole = super::tree();
    let mut shown = clap::Command::new("tollgate")
        .version(env!("CARGO_PKG_VERSION"))
        .args(whole.get_arguments())
        .subcommands(whole.get_subcommands().filter(|command| !command.is_hide_set()));
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut shown, "tollgate", &mut script);
    print(String::from_utf8_lossy(&script).trim_end()).map(|()| 0)
}
