//! What the request path would decide, worked out with no DNS, no socket and no store.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method, Uri};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::config::Config;
use crate::config::file::Test;
use crate::config::profile::Profile;
use crate::config::tool_server::Protocol;
use crate::config::values::{List, Verdict};
use crate::matcher::scope::host_matches;
use crate::policy::action::{Action, Progress, Request, RunFacts};
use crate::policy::form::{self, Form};
use crate::policy::trace::{self, Step};
use crate::policy::{self, Decision, Undecided};
use crate::provider::Endpoint;
use crate::proxy::admit::judge;
use crate::proxy::state::settings::service_at;
use crate::tool::call::{ToolCall, ToolSource};
use crate::upstream::route::Router;

/// What `tollgate explain` is asked, here or at a gateway.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExplainRequest {
    /// An HTTP method, or `TCP` with `HOST:PORT` as the URL.
    pub method: String,
    pub url: String,
    #[serde(default)]
    pub body: String,
    /// Also judge a call of this tool.
    pub tool: Option<String>,
    pub toolset: Option<String>,
    pub args: Option<serde_json::Value>,
    pub source: Option<ToolSource>,
    pub server: Option<String>,
    #[serde(default)]
    pub marks: Vec<String>,
    #[serde(default)]
    pub contained: bool,
    pub profile: Option<String>,
    /// The owner of the run that it is judged for.
    pub by: Option<String>,
}

impl ExplainRequest {
    pub fn into_case(self) -> Test {
        let Self { method, url, body, tool, toolset, args, source, server, marks, contained, .. } = self;
        let (request, marks) = (format!("{method} {url}"), List(marks));
        Test { request, body, tool, toolset, args, source, server, marks, contained, expect: Verdict::Allow }
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Explanation {
    pub profile: String,
    pub verdict: Verdict,
    pub rule: Option<String>,
    /// The reason code, if it is refused.
    pub reason: Option<String>,
    pub message: String,
    /// The rules that were tried, in order.
    pub trace: Vec<Step>,
}

/// What is known of a decision even if it ends in a refusal.
#[derive(Default)]
struct Findings {
    rule: Option<String>,
    trace: Vec<Step>,
}

/// Judges as for a new run of `owner` that has the case's marks.
pub fn explain(config: &Config, profile: &Arc<Profile>, case: &Test, owner: &str) -> Result<Explanation> {
    let (method, given) = case
        .request
        .trim()
        .split_once(' ')
        .with_context(|| format!("{:?} needs a method and a URL", case.request))?;
    let method: Method =
        method.to_uppercase().parse().map_err(|_| anyhow!("{method:?} is not an HTTP method"))?;
    let scheme = if matches!(method.as_str(), "CONNECT" | "TCP") { "tcp" } else { "https" };
    let url =
        if given.contains("://") { given.trim().to_owned() } else { format!("{scheme}://{}", given.trim()) };
    let url: Uri = url.parse().with_context(|| format!("{given:?} is not a URL"))?;
    let mut findings = Findings::default();
    let decided = decide(config, profile, case, owner, (&method, &url), &mut findings);
    let Findings { rule, trace } = findings;
    Ok(match decided {
        Ok(decision) => {
            let outcome = if decision.verdict == Verdict::Ask { "held for approval" } else { "allowed" };
            Explanation {
                profile: profile.name.clone(),
                verdict: decision.verdict,
                rule,
                trace,
                reason: None,
                message: format!(
                    "It is {outcome} by {}.{}",
                    decision.author(),
                    unmetered_note(config, &decision, &method, &url)
                ),
            }
        }
        Err(refusal) => Explanation {
            profile: profile.name.clone(),
            verdict: Verdict::Deny,
            rule,
            trace,
            reason: Some(refusal.reason.code().to_owned()),
            message: refusal.to_string(),
        },
    })
}

fn decide(
    config: &Config,
    profile: &Arc<Profile>,
    case: &Test,
    owner: &str,
    (method, url): (&Method, &Uri),
    findings: &mut Findings,
) -> Result<Decision, Refusal> {
    let is_tcp = url.scheme_str() == Some("tcp");
    let target = match url.authority().filter(|_| is_tcp) {
        Some(authority) if authority.port().is_none() => Err("A TCP connection needs a port".into()),
        Some(authority) => Target::parse(authority.as_str(), true),
        None => Target::from_url(url),
    };
    let target = target.map_err(|why| Reason::BadRequest.because(format!("{why}.")))?;
    let (headers, json, is_metered) =
        (HeaderMap::new(), judge::as_json(case.body.as_bytes())?, service_at(config, &target).is_some());
    let as_form = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(form::MEDIA_TYPE))]);
    let form = Form::parse(method, &as_form, case.body.as_bytes());
    let request = Request {
        method,
        target: &target,
        path: url.path(),
        query: url.query(),
        headers: &headers,
        json: Some(&json),
        form: Some(&form),
        is_metered,
    };
    let marks = case.marks.iter().chain(&profile.marks).map(|mark| (mark.clone(), String::new())).collect();
    let run = RunFacts {
        profile: &profile.name,
        owner,
        is_contained: case.contained,
        progress: Some(&Progress { marks, ..Progress::default() }),
    };
    let router = Router::new(config.upstream.clone(), vec![config.proxy.listen.0, config.admin.listen.0]);
    let profiles = std::slice::from_ref(profile);
    if is_tcp {
        findings.trace = trace::of_tcp(profile, &Action::unread(&target, run));
        let decision = judge::tcp::decide(config, profiles, &target, run).map_err(undecided)?;
        findings.rule = decision.rule_name().map(str::to_owned);
        return judge::tcp::check(&decision, config, &router, &target).map(|()| decision);
    }
    let decide = |tool| policy::judge(profiles, &Action { request, tool, run }).map_err(undecided);
    let tool = tool_call(profile, case, &request);
    let actions = [None].into_iter().chain(tool.as_ref().map(Some));
    findings.trace = actions.flat_map(|tool| trace::of(profile, &Action { request, tool, run })).collect();
    let (of_request, of_tool) = (decide(None)?, tool.as_ref().map(|tool| decide(Some(tool))).transpose()?);
    let decision = of_tool.iter().cloned().fold(of_request.clone(), Decision::with_tool);
    findings.rule = decision.rule_name().map(str::to_owned);
    judge::check(&of_request, &router, method, &target, None)?;
    of_tool.iter().try_for_each(|of_tool| judge::check(of_tool, &router, method, &target, tool.as_ref()))?;
    Ok(decision)
}

fn undecided(why: Undecided) -> Refusal {
    match why {
        Undecided::Ambiguous(why) => judge::ambiguous(&why),
        Undecided::NeedsBody | Undecided::NeedsForm | Undecided::NeedsProgress => {
            Reason::Unavailable.because("A rule needs more than was given.")
        }
    }
}

/// Where the case does not say, the source and server are those that such a call at this host would have.
fn tool_call(profile: &Profile, case: &Test, request: &Request<'_>) -> Option<ToolCall> {
    let (name, host) = (case.tool.clone()?, request.target.authority());
    let declared = profile.tool_servers.iter().find(|server| {
        host_matches(&server.host, request.target)
            && server
                .path
                .as_ref()
                .is_none_or(|paths| paths.iter().any(|path| path.nearly_matches(request.path)))
    });
    let (source, server) = match declared {
        Some(server) if server.protocol == Protocol::Mcp => (ToolSource::Mcp, server.name.clone()),
        Some(server) => (ToolSource::Http, server.name.clone()),
        None if request.is_metered => (ToolSource::Model, host),
        None if matches!(name.as_str(), "git.push" | "graphql.mutation") => (ToolSource::Http, host),
        None => {
            (ToolSource::Mcp, crate::proxy::state::mcp_directory::endpoint_at(request.target, request.path))
        }
    };
    let args = case.args.clone().unwrap_or(serde_json::json!({}));
    Some(ToolCall {
        name,
        toolset: case.toolset.clone(),
        source: case.source.unwrap_or(source),
        server: case.server.clone().unwrap_or(server),
        args,
    })
}

fn unmetered_note(config: &Config, decision: &Decision, method: &Method, url: &Uri) -> &'static str {
    let endpoint = |target: Target| {
        Some(service_at(config, &target)?.endpoint(target.host.as_str(), method, url.path(), false))
    };
    match Target::from_url(url).ok().and_then(endpoint) {
        Some(Endpoint::Unmetered) if decision.amount(|rule| rule.price_usd).is_none() => {
            " But it cannot be metered, so it is refused as `unpriced_model` unless its rule has `price_usd`."
        }
        _ => "",
    }
}

#[cfg(test)]
mod tests {
    use super::explain;
    use crate::config::environment::Environment;
    use crate::config::{Options, preset};

    #[test]
    fn every_preset_passes_its_own_tests() {
        let env = Environment::from([("AZURE_OPENAI_ENDPOINT", "https://example.openai.azure.com/")]);
        for (name, _) in preset::PRESETS {
            let preset = preset::load(name, &env).unwrap();
            assert!(!preset.test.is_empty(), "{name} has no tests");
            assert!(preset.rule.iter().all(|rule| rule.get_ref().validate().is_ok()), "{name}");
            assert!(preset.tool_server.iter().all(|server| server.get_ref().validate().is_ok()), "{name}");
            // A preset of nothing but safeguards is tried beside a rule that allows everything.
            let only_tightens =
                preset.policy.presets.is_none() && preset.rule.iter().all(|rule| rule.get_ref().always);
            let allow = if only_tightens { vec!["*".parse().unwrap()] } else { Vec::new() };
            // A framework's tool calls come in a provider's replies.
            let presets = vec![(*name).into(), "openai".into()];
            let options = Options { presets, allow, env: env.clone(), ..Options::default() };
            let config = options.load().unwrap();
            for test in preset.test {
                let got = explain(&config, config.profile("default").unwrap(), &test, "me").unwrap();
                assert_eq!(got.verdict, test.expect, "{name}: {test:?}: {}", got.message);
            }
        }
    }
}
