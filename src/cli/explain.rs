//! `tollgate explain`: the policy's and the guard's answer to a request, which is not sent.

use anyhow::{Context, Result};

use super::output::{Output, table};
use super::run::PolicyFlags;
use crate::config::file::Test;
use crate::config::{Config, Options};
use crate::control::explain::{ExplainRequest, Explanation, explain};
use crate::control::remote::{Remote, URL_VARIABLE};
use crate::launch;
use crate::policy::trace::{About, Step};
use crate::tool::call::ToolSource;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tollgate explain DELETE https://api.github.com/repos/acme/site")]
pub struct Args {
    /// An HTTP method, or TCP for a connection to HOST:PORT
    method: String,
    url: String,
    /// The request's body, for rules that read `request.json` or `request.form`
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    body: String,
    /// Also judge a call of this tool
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    /// The toolset or namespace that the tool belongs to, such as browser
    #[arg(long, value_name = "NAME", requires = "tool")]
    toolset: Option<String>,
    /// The tool's arguments
    #[arg(long, value_name = "JSON", requires = "tool")]
    args: Option<String>,
    /// Where the tool call comes from [default: by the host]
    #[arg(long, value_enum, requires = "tool")]
    source: Option<ToolSource>,
    /// The tool's server [default: by the host]
    #[arg(long, value_name = "NAME", requires = "tool")]
    server: Option<String>,
    /// Judge as if the run had this mark
    #[arg(long, value_name = "MARK", value_delimiter = ',')]
    marks: Vec<String>,
    /// Judge as if the run were isolated and had a checkpoint
    #[arg(long)]
    contained: bool,
    #[command(flatten)]
    policy: PolicyFlags,
}

pub async fn execute(args: Args, options: Options, output: Output) -> Result<u8> {
    let Args { method, url, body, tool, toolset, args, source, server, marks, contained, policy } = args;
    let options = policy.onto(options);
    let args = args.as_deref().map(serde_json::from_str).transpose().context("--args is not JSON")?;
    let (profile, by) = (options.profile.clone(), Some(super::user()));
    let request = ExplainRequest {
        method,
        url,
        body,
        tool,
        toolset,
        args,
        source,
        server,
        marks,
        contained,
        profile,
        by,
    };
    let explanation = match options.env.get(URL_VARIABLE) {
        Some(_) => at_gateway(&request, options).await?,
        None => locally(&request.into_case(), &options)?,
    };
    output.show(&explanation, |explanation| {
        let row = |step: &Step| {
            let rule = format!("  {}", step.rule.as_deref().unwrap_or("(default)"));
            [rule, step.action.as_str().to_owned(), step.why.clone()]
        };
        let tried = |heading: &str, about| {
            let rows = table(explanation.trace.iter().filter(|step| step.about == about).map(row));
            if rows.is_empty() { rows } else { format!("\n{heading}\n{rows}") }
        };
        format!(
            "{}: {}\n{}{}",
            explanation.verdict.as_str(),
            explanation.message,
            tried("Rules on the request:", About::Request),
            tried("Rules on the tool call:", About::Tool)
        )
    })
}

async fn at_gateway(request: &ExplainRequest, options: Options) -> Result<Explanation> {
    launch::remote::check_flags(&options)?;
    launch::remote::warn_of_local_rules(&options.read()?)?;
    // The profile is the gateway's, and this machine's config need not have it.
    let options = Options { profile: None, ..options };
    let api = Remote::named(&options, &options.load()?)?.context("there is no gateway")?;
    let explanation: Explanation = api.post("/explain", request).await?;
    tracing::info!(
        "this is the verdict of the gateway at {URL_VARIABLE}, under its profile {:?}",
        explanation.profile
    );
    Ok(explanation)
}

fn locally(case: &Test, options: &Options) -> Result<Explanation> {
    let text = options.read()?;
    let under = |options: &Options| {
        let config = Config::parse(&text, options)?;
        explain(&config, config.profile(options.profile())?, case, &super::user())
    };
    let explanation = under(options)?;
    let of_run = under(&Options { for_run: true, ..options.clone() }).ok();
    if let Some(other) = of_run.filter(|other| other.verdict != explanation.verdict) {
        tracing::info!(
            "this is the verdict under `serve`. `run` has other defaults for `policy.default` and `policy.presets`, \
             and gives: {}",
            other.verdict.as_str()
        );
    }
    Ok(explanation)
}
