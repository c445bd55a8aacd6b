//! Asking the policy about a call, and fetching what its rules turn out to need. Nothing is recorded or enforced here.

use std::sync::Arc;

use http::Method;

use super::tcp;
use crate::base::json::{JsonError, parse_unambiguous};
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::matcher::scope::methods_of;
use crate::policy::action::{Action, Progress, Request, RunFacts, ToolCall};
use crate::policy::{self, Decision, Undecided};
use crate::proxy::admit::candidate::{ReadOnly, Waits};
use crate::proxy::admit::{Call, Protocol};
use crate::proxy::body::size_of_arguments;
use crate::proxy::state::ProxyState;
use crate::proxy::state::settings::Snapshot;
use crate::run::{Run, marks};

/// What the policy says of a call. It may be a denial.
pub struct Ruling {
    /// The strictest of the decisions on the request and on its tool calls.
    pub decision: Decision,
    /// The run's marks and spend, if a rule read them. If none did, they cannot change the ruling.
    pub progress: Option<Progress>,
    of_request: Option<Decision>,
    of_tools: Vec<Decision>,
}

impl Ruling {
    /// Each action's own decision: the request's, then its tool calls'.
    pub fn parts<'a>(&'a self, call: &'a Call) -> impl Iterator<Item = (Option<&'a ToolCall>, &'a Decision)> {
        let of_tools = self.of_tools(call).map(|(tool, decision)| (Some(tool), decision));
        self.of_request.iter().map(|decision| (None, decision)).chain(of_tools)
    }

    pub fn of_tools<'a>(&'a self, call: &'a Call) -> impl Iterator<Item = (&'a ToolCall, &'a Decision)> {
        call.tools.iter().zip(&self.of_tools)
    }

    /// Whether the same rules gave each action the same verdict.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let (own, others) =
            (self.of_request.iter().chain(&self.of_tools), other.of_request.iter().chain(&other.of_tools));
        own.zip(others).all(|(own, other)| own.is_same_as(other))
    }
}

pub(in crate::proxy::admit) async fn decide(
    state: &ProxyState,
    run: &Arc<Run>,
    snapshot: &Snapshot,
    call: &mut ReadOnly<'_>,
    own_marks: &[String],
    waits: &Waits,
) -> Result<Ruling, Refusal> {
    let mut progress = None;
    loop {
        match evaluate(run, snapshot, call, progress.as_ref()).await {
            Ok(ruling) => return Ok(Ruling { progress, ..ruling }),
            Err(Undecided::NeedsBody) => call.read_json().await?,
            Err(Undecided::NeedsForm) => Box::pin(call.read_form()).await?,
            Err(Undecided::NeedsProgress) => {
                progress = Some(read_progress(state, run, own_marks).await?);
                waits.clear();
            }
            Err(Undecided::Ambiguous(why)) => return Err(ambiguous(&why)),
        }
    }
}

/// The ruling, from what is known so far.
pub async fn evaluate(
    run: &Run,
    snapshot: &Snapshot,
    call: &Call,
    progress: Option<&Progress>,
) -> Result<Ruling, Undecided> {
    // A tool call in a reply was not parsed from the request's body.
    let size = call.body.parsed_size().max(size_of_arguments(&call.tools));
    let deciding = call.body.account().compute(size, || each_action(run, snapshot, call, progress));
    let (mut of_request, mut of_tools) = deciding.await?;
    let mut all = of_request.iter().chain(&of_tools).cloned();
    let mut decision =
        all.next().map_or_else(Decision::nothing_allowed, |first| all.fold(first, Decision::with_tool));
    // An observed run has its verdicts waived, except on an unread connection, where nothing could be observed.
    if run.is_observed && !call.protocol.is_unread() {
        of_request.iter_mut().chain(&mut of_tools).chain([&mut decision]).for_each(Decision::waive);
    }
    Ok(Ruling { decision, progress: None, of_request, of_tools })
}

fn each_action(
    run: &Run,
    snapshot: &Snapshot,
    call: &Call,
    progress: Option<&Progress>,
) -> Result<(Option<Decision>, Vec<Decision>), Undecided> {
    let Call { protocol, head, target, json, form, tools, is_metered, .. } = call;
    if *protocol == Protocol::Tcp {
        let Snapshot { settings, profiles } = snapshot;
        return Ok((
            Some(tcp::decide(&settings.config, profiles, target, facts(run, progress))?),
            Vec::new(),
        ));
    }
    if *protocol == Protocol::Tls {
        let decision = unread(run, snapshot, target, progress)?.unwrap_or_else(Decision::nothing_allowed);
        return Ok((Some(decision), Vec::new()));
    }
    let under = |method: &Method, tool: Option<&ToolCall>| {
        let (path, query, headers) = (head.uri.path(), head.uri.query(), &head.headers);
        let request = Request {
            method,
            target,
            path,
            query,
            headers,
            json: json.as_ref(),
            form: form.as_deref(),
            is_metered: *is_metered,
        };
        policy::judge(&snapshot.profiles, &Action { request, tool, run: facts(run, progress) })
    };
    // A header such as X-HTTP-Method-Override gives a request a second method.
    let methods = methods_of(head).map_err(Undecided::Ambiguous)?;
    let under_each_method = |tool: Option<&ToolCall>| {
        let mut overrides = methods.iter().skip(1);
        overrides.try_fold(under(&head.method, tool)?, |so_far, method| {
            Ok::<_, Undecided>(so_far.and(under(method, tool)?))
        })
    };
    let of_request = protocol.checks().request_rules.then(|| under_each_method(None)).transpose()?;
    Ok((of_request, tools.iter().map(|tool| under_each_method(Some(tool))).collect::<Result<_, _>>()?))
}

/// Whether a connection to this target goes through the pipeline unread. If not, each request in it does.
pub async fn passes_unread(state: &ProxyState, run: &Arc<Run>, target: &Target) -> Result<bool, Refusal> {
    let snapshot = Snapshot::of(state.settings(), run).ok().filter(|_| !run.has_ended());
    let Some(snapshot) = snapshot else { return Ok(false) };
    let mut progress = None;
    loop {
        match unread(run, &snapshot, target, progress.as_ref()) {
            Err(Undecided::NeedsProgress) => progress = Some(read_progress(state, run, &[]).await?),
            decided => return Ok(matches!(decided, Ok(Some(_)))),
        }
    }
}

fn unread(
    run: &Run,
    Snapshot { settings, profiles }: &Snapshot,
    target: &Target,
    progress: Option<&Progress>,
) -> Result<Option<Decision>, Undecided> {
    if tcp::why_always_read(&settings.config, target).is_some() {
        return Ok(None);
    }
    policy::judge_unread(profiles, &Action::unread(target, facts(run, progress)))
}

/// From the store, so that it has what other processes have committed. `own_marks` are left out.
pub async fn read_progress(
    state: &ProxyState,
    run: &Arc<Run>,
    own_marks: &[String],
) -> Result<Progress, Refusal> {
    loop {
        let (generation, run) = (marks::generation(), run.clone());
        let (spent, marks) = state.store.read(move |tx| tx.spent_and_marks(run.root())).await?;
        let mut progress = Progress { marks, spent };
        // The read is itself a wait.
        if marks::generation() == generation {
            progress.marks.retain(|mark, _| !own_marks.contains(mark));
            return Ok(progress);
        }
    }
}

pub fn facts<'a>(run: &'a Run, progress: Option<&'a Progress>) -> RunFacts<'a> {
    RunFacts { profile: run.profile(), owner: &run.owner, is_contained: run.is_contained, progress }
}

pub fn as_json(content: &[u8]) -> Result<Result<serde_json::Value, String>, Refusal> {
    match parse_unambiguous(content) {
        _ if content.is_empty() => Ok(Ok(serde_json::Value::Null)),
        Ok(json) => Ok(Ok(json)),
        Err(error @ JsonError::NotJson(_)) => Ok(Err(error.to_string())),
        Err(error @ JsonError::Refused(_)) => {
            Err(Reason::BadRequest.because(format!("A rule depends on this body, and {error}.")))
        }
    }
}

pub fn ambiguous(why: &str) -> Refusal {
    Reason::BadRequest.because(format!(
        "Servers would read this request in different ways: {why}. Send it in a plain form."
    ))
}
