//! Judging: the policy's verdict on a call. A denial ends here.

mod browser;
mod ruling;
pub mod tcp;

use http::Method;

pub(super) use self::ruling::{Ruling, decide, evaluate, read_progress};
pub use self::ruling::{ambiguous, as_json, facts, passes_unread};
use super::candidate::Round;
use super::{Protocol, Stop, confirm, mark};
use crate::audit::Flag;
use crate::base::refusal::{Reason, Refusal, Remedy};
use crate::base::target::Target;
use crate::base::text::shorten;
use crate::config::rule::Rule;
use crate::config::values::Verdict;
use crate::policy::Decision;
use crate::proxy::body::size_of_arguments;
use crate::tool::call::ToolCall;
use crate::upstream::route::Router;

/// Proof that the policy denies neither the request nor any of its tool calls.
pub(super) struct Judged<'a> {
    pub round: Round<'a>,
    pub ruling: NotDenied,
    _proof: (),
}

/// A ruling that is `allow` or `ask`. Only [`judge`] makes one, and nothing can change it.
pub(super) struct NotDenied(Box<Ruling>);

pub(super) async fn judge(mut round: Round<'_>) -> Result<Judged<'_>, Stop> {
    let Round { call, snapshot, exchange, history, waits } = &mut round;
    // Nothing goes out unrecorded, so without a store nothing goes out.
    exchange.state.store.ready().await?;
    exchange.run.check_active()?;

    exchange.arguments = None;
    if !call.tools.is_empty() {
        // Named before the ruling, which may fail.
        exchange.record.tools =
            call.tools.iter().map(|tool| exchange.tool_record(tool, None, "deny")).collect();
        Box::pin(exchange.keep_arguments(&call.tools, size_of_arguments(&call.tools))).await;
    }
    let ruling = decide(&exchange.state, &exchange.run, snapshot, call, &history.own_marks, waits).await?;
    let tools = ruling.of_tools(call).map(|(tool, decision)| {
        exchange.tool_record(tool, decision.rule_name(), decision.verdict_on_record().as_str())
    });
    exchange.record.tools = tools.collect();
    exchange.record.rule = ruling.decision.rule_name().map(str::to_owned);

    if ruling.decision.rule.is_none() || ruling.decision.verdict == Verdict::Ask {
        browser::refuse_background(&call.target, &call.head)?;
    }
    let router = &snapshot.settings.upstream.router;
    let checked = ruling.parts(call).try_for_each(|(tool, decision)| match call.protocol {
        Protocol::Tcp => tcp::check(decision, &snapshot.settings.config, router, &call.target),
        _ => check(decision, router, &call.head.method, &call.target, tool),
    });
    if let Err(refusal) = checked {
        Box::pin(mark::for_denial(exchange, &ruling.decision)).await?;
        exchange.record.verdict = Some(Verdict::Deny.as_str().to_owned());
        return Err(refusal.into());
    }

    let mut judged = Judged { round, ruling: NotDenied(ruling.into()), _proof: () };
    confirm::check_pins(&mut judged).await?;
    let (exchange, decision) = (&mut *judged.round.exchange, &judged.ruling.decision);
    exchange.record.verdict = Some(decision.verdict_on_record().as_str().to_owned());
    if decision.waived.is_some() {
        exchange.flag(Flag::Observed);
    }
    Ok(judged)
}

/// Refuses what is denied, and what the guard would refuse anyway, so that no person is asked in vain.
pub fn check(
    decision: &Decision,
    router: &Router,
    method: &Method,
    target: &Target,
    tool: Option<&ToolCall>,
) -> Result<(), Refusal> {
    let is_denied = decision.verdict == Verdict::Deny;
    if tool.is_none() && (!is_denied || decision.rule.is_none()) {
        router.check_offline(target, |ip| decision.opens(ip))?;
    }
    if !is_denied {
        return Ok(());
    }
    let what = match tool {
        Some(tool) => format!("This call of the tool {:?}", shorten(&tool.full_name(), 200)),
        None => format!("This {method} request to {}", target.authority()),
    };
    let refusal = Reason::PolicyDenied.because(format!("{what} is denied by {}.", decision.author()));
    Err(refusal.remedy(remedy(decision.rule.as_deref(), target, tool)))
}

/// What would let a call through that this rule, or the default, denies or holds.
pub fn remedy(rule: Option<&Rule>, target: &Target, tool: Option<&ToolCall>) -> Remedy {
    let text = match rule {
        None if let Some(tool) = tool => {
            format!("To allow it, add a [[rule]] with tool = {:?}.", shorten(&tool.name, 200))
        }
        None => {
            let host = target.authority();
            return Remedy::by_flag(format!(
                "To allow it, pass `--allow {host}` or add a [[rule]] for that host."
            ));
        }
        Some(rule) if rule.always && rule.can_be_overridden() => {
            let tool =
                tool.map(|tool| format!("tool = {:?} and ", shorten(&tool.name, 200))).unwrap_or_default();
            format!(
                "To allow such calls, add a [[rule]] that allows them, with {tool}overrides = {:?}.",
                rule.name
            )
        }
        Some(rule) if rule.always => {
            format!("To allow it, change that rule or add {:?} to `policy.disable`.", rule.name)
        }
        Some(rule) => format!("To allow it, put a [[rule]] that allows it before {:?}.", rule.name),
    };
    text.into()
}

impl std::ops::Deref for NotDenied {
    type Target = Ruling;

    fn deref(&self) -> &Ruling {
        &self.0
    }
}
