//! `tollgate grants`.

use anyhow::Result;

use super::output::{Output, table};
use crate::approval::grant::Grant;
use crate::base::clock::{Timestamp, roughly};
use crate::base::text::visible;
use crate::config::Options;
use crate::control::grants::ListedGrant;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List what is approved for always, in every project
    #[command(after_help = "Example:\n  tollgate grants list")]
    List,
    /// Remove a grant, so that its calls are asked about again
    #[command(after_help = "Example:\n  tollgate grants revoke ID")]
    Revoke { id: String },
}

pub async fn execute(command: Command, options: &Options, output: Output) -> Result<u8> {
    let control = super::control(options).await?;
    match command {
        Command::List => output.show(&control.grants(options).await?, |grants| list(grants)),
        Command::Revoke { id } => {
            super::outside_run(&format!("revoke {id}"))?;
            output.show(&control.revoke_grant(&id, &super::user()).await?, |grant| {
                format!("{}: revoked; it covered {}", grant.id, visible(&grant.covers.join(" and ")))
            })
        }
    }
}

fn list(grants: &[ListedGrant]) -> String {
    if grants.is_empty() {
        return "Nothing is approved for always. `tollgate approvals approve ID --always` does that.".into();
    }
    let row = |ListedGrant { grant, changed_rules }: &ListedGrant| {
        let used =
            grant.used_at.map_or("never".into(), |at| format!("{} ago", roughly(Timestamp::now().since(at))));
        let Grant { id, owner, project, rules, covers, .. } = grant.clone();
        let marked = |rule: String| if changed_rules.contains(&rule) { rule + " (changed)" } else { rule };
        let rules: Vec<_> = rules.into_iter().map(marked).collect();
        [id, owner, project, rules.join(", "), used, covers.join(" and ")]
    };
    let head = ["ID", "OWNER", "PROJECT", "RULES", "USED", "COVERS"].map(String::from);
    let mut text = table([head].into_iter().chain(grants.iter().map(row)));
    if grants.iter().any(|listed| !listed.changed_rules.is_empty()) {
        text += "\nA rule that is marked as changed is not in this config as it was. The grant no longer answers it.";
    }
    text
}
