//! `tollgate tokens`.

use anyhow::Result;

use super::output::{Output, table};
use crate::audit::name_of;
use crate::base::money::Money;
use crate::config::Options;
use crate::config::access::{Name, Role};
use crate::config::values::Span;
use crate::control::Control;
use crate::control::tokens::{self, NewToken, TokenStatus};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token and print it, this once
    #[command(
        after_help = "Example:\n  tollgate tokens create ci --role launcher --profile default --max-budget 2"
    )]
    Create {
        /// Whose it is: the owner of its runs and the approver of its decisions
        name: Name,
        /// What it may do
        #[arg(long)]
        role: Role,
        /// A profile that a launcher may use; can be repeated
        #[arg(long = "profile", value_name = "NAME")]
        profiles: Vec<String>,
        /// The largest budget that a launcher may give a run [default: the profile's]
        #[arg(long, value_name = "USD")]
        max_budget: Option<Money>,
        /// How long it works [default: 30d]
        #[arg(long, value_name = "TIME")]
        ttl: Option<Span>,
    },
    /// List tokens, without their secrets
    #[command(after_help = "Example:\n  tollgate tokens list")]
    List,
    /// End a token and its browser sessions; its runs go on
    #[command(after_help = "Example:\n  tollgate tokens revoke ID")]
    Revoke { id: String },
}

pub async fn execute(command: Command, options: Options, output: Output) -> Result<u8> {
    super::outside_run("manage tokens")?;
    let config = options.load()?;
    let control = Control::open(&options, &config).await?;
    match command {
        Command::Create { name, role, profiles, max_budget, ttl } => {
            let new =
                NewToken { name, role, profiles, max_budget_usd: max_budget, ttl, by: Some(super::user()) };
            let made = match &control {
                Control::Local(store) => tokens::create(store, &config, new).await?,
                Control::Remote(api) => api.post("/tokens", &new).await?,
            };
            tracing::info!("{} works until {}, and cannot be shown again", made.id, made.expires_at);
            output.show(&made, |made| made.token.clone().unwrap_or_default())
        }
        Command::List => output.show(&control.tokens().await?, |all| list(all)),
        Command::Revoke { id } => output.show(&control.revoke_token(&id, &super::user()).await?, |token| {
            format!("{}: {}", token.id, name_of(&token.state))
        }),
    }
}

fn list(all: &[TokenStatus]) -> String {
    if all.is_empty() {
        return "No tokens yet. Make one with `tollgate tokens create NAME --role ROLE`.".into();
    }
    let row = |one: &TokenStatus| {
        [
            one.id.clone(),
            one.name.as_str().to_owned(),
            name_of(&one.state),
            one.expires_at.to_string(),
            one.rights(),
        ]
    };
    table([["ID", "NAME", "STATE", "UNTIL", "ROLE"].map(String::from)].into_iter().chain(all.iter().map(row)))
}
