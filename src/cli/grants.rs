//! `tollgate grants`.

use anyhow::Result;

use super::output::{Output, table};
use crate::approval::grant::Grant;
use crate::base::clock::{Timestamp, roughly};
use crate::base::text::visible;
use crate::control::Control;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List what is approved for always, in every project
    #[command(after_help = "Example:\n  tollgate grants list")]
    List,
    /// Remove a grant, so that its calls are asked about again
    #[command(after_help = "Example:\n  tollgate grants revoke ID")]
    Revoke { id: String },
}

pub async fn execute(command: Command, control: &Control, output: Output) -> Result<u8> {
    match command {
        Command::List => output.show(&control.grants().await?, |grants| list(grants)),
        Command::Revoke { id } => {
            super::outside_run(&format!("revoke {id}"))?;
            output.show(&control.revoke_grant(&id, &super::user()).await?, |grant| {
                format!("{}: revoked; it covered {}", grant.id, visible(&grant.covers.join(" and ")))
            })
        }
    }
}

fn list(grants: &[Grant]) -> String {
    if grants.is_empty() {
        return "Nothing is approved for always. `tollgate approvals approve ID --always` does that.".into();
    }
    let row = |grant: &Grant| {
        let used =
            grant.used_at.map_or("never".into(), |at| format!("{} ago", roughly(Timestamp::now().since(at))));
        let Grant { id, owner, project, rules, covers, .. } = grant.clone();
        [id, owner, project, rules.join(", "), used, covers.join(" and ")]
    };
    let head = ["ID", "OWNER", "PROJECT", "RULES", "USED", "COVERS"].map(String::from);
    table([head].into_iter().chain(grants.iter().map(row)))
}
