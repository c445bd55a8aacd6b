//! `tollgate explain`: the policy's and the guard's answer to a request, with no DNS and no socket.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use http::{HeaderMap, Method, Uri};
use serde::Serialize;

use super::output::Output;
use super::run::PolicyFlags;
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::config::profile::Profile;
use crate::config::values::Verdict;
use crate::config::{Config, Options};
use crate::policy::action::{Action, Progress, Request, RunFacts, ToolCall, ToolSource};
use crate::policy::{self, Decision, Undecided};
use crate::proxy::judge;
use crate::upstream::route::Router;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tollgate explain DELETE https://api.github.com/repos/acme/site")]
pub struct Args {
    method: String,
    url: String,
    /// The request's body, for rules that read `request.json`
    #[arg(long, value_name = "JSON", default_value = "", hide_default_value = true)]
    body: String,
    /// Also judge a call of this MCP tool
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    /// The tool's arguments
    #[arg(long, value_name = "JSON", requires = "tool")]
    args: Option<String>,
    #[command(flatten)]
    policy: PolicyFlags,
}

#[derive(Serialize)]
pub struct Explanation {
    pub verdict: Verdict,
    pub rule: Option<String>,
    /// The reason code, if it is refused.
    pub reason: Option<&'static str>,
    pub message: String,
}

pub struct Sample<'a> {
    pub method: &'a str,
    pub url: &'a str,
    pub body: &'a str,
    pub tool: Option<(&'a str, serde_json::Value)>,
}

pub fn execute(args: Args, options: Options, output: Output) -> Result<u8> {
    let options = args.policy.onto(options);
    let config = options.load()?;
    let tool_args =
        serde_json::from_str(args.args.as_deref().unwrap_or("{}")).context("--args is not JSON")?;
    let sample = Sample {
        method: &args.method,
        url: &args.url,
        body: &args.body,
        tool: args.tool.as_deref().map(|name| (name, tool_args)),
    };
    let explanation = explain(&config, config.profile(options.profile())?, sample)?;
    output.show(&explanation, |explanation| {
        format!("{}: {}", explanation.verdict.as_str(), explanation.message)
    })
}

/// Judges as for a new run: no marks, and nothing spent.
pub fn explain(config: &Config, profile: &Arc<Profile>, sample: Sample<'_>) -> Result<Explanation> {
    let method: Method = sample
        .method
        .to_uppercase()
        .parse()
        .map_err(|_| anyhow!("{:?} is not an HTTP method", sample.method))?;
    let url =
        if sample.url.contains("://") { sample.url.to_owned() } else { format!("https://{}", sample.url) };
    let url: Uri = url.parse().with_context(|| format!("{:?} is not a URL", sample.url))?;
    let mut rule = None;
    let judged = decide(profile, &method, &url, sample).and_then(|(decision, target)| {
        rule = decision.rule_name().map(str::to_owned);
        let router = Router::new(config.upstream.clone(), vec![config.proxy.listen.0, config.admin.listen.0]);
        judge::check(&decision, &router, &method, &target).map(|()| decision)
    });
    Ok(match judged {
        Ok(decision) => {
            let outcome = if decision.verdict == Verdict::Ask { "held for approval" } else { "allowed" };
            Explanation {
                verdict: decision.verdict,
                rule,
                reason: None,
                message: format!("It is {outcome} by {}.", decision.author()),
            }
        }
        Err(refusal) => Explanation {
            verdict: Verdict::Deny,
            rule,
            reason: Some(refusal.reason.code()),
            message: refusal.to_string(),
        },
    })
}

fn decide(
    profile: &Arc<Profile>,
    method: &Method,
    url: &Uri,
    sample: Sample<'_>,
) -> Result<(Decision, Target), Refusal> {
    let target = Target::from_url(url).map_err(|why| Reason::BadRequest.because(format!("{why}.")))?;
    let (headers, json, owner) = (HeaderMap::new(), judge::as_json(sample.body.as_bytes())?, super::user());
    let request = Request {
        method,
        target: &target,
        path: url.path(),
        query: url.query(),
        headers: &headers,
        json: Some(&json),
    };
    let run = RunFacts { profile: &profile.name, owner: &owner, progress: Some(&Progress::default()) };
    let judge = |tool| {
        policy::judge(std::slice::from_ref(profile), &Action { request, tool, run }).map_err(|undecided| {
            match undecided {
                Undecided::Ambiguous(why) => judge::ambiguous(&why),
                Undecided::NeedsBody | Undecided::NeedsProgress => {
                    Reason::Unavailable.because("A rule needs more than was given.")
                }
            }
        })
    };
    let tool = sample.tool.map(|(name, args)| ToolCall {
        name: name.to_owned(),
        source: ToolSource::Mcp,
        server: target.authority(),
        args,
    });
    let of_request = judge(None)?;
    let decision = match &tool {
        Some(tool) => of_request.with_tool(judge(Some(tool))?),
        None => of_request,
    };
    Ok((decision, target))
}
