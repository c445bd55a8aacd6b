//! Asking the user about each new version of a file that runs outside.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use similar::{ChangeTag, TextDiff};

use super::ask::person_is_there;
use super::changes::{name, names};
use super::terminal::prompt::Prompt;
use crate::base::process::Signals;
use crate::base::text::count;
use crate::base::{redact, tasks};
use crate::sandbox::Content;
use crate::sandbox::review::{Change, Proposal, Review, Source};

/// Past this, the rest of a file is shown as replaced whole.
const COMPARE_FOR: Duration = Duration::from_secs(1);
const CONTEXT_LINES: usize = 3;

#[derive(Clone, Copy)]
struct Limits {
    /// A change that takes more rows is not shown, and cannot be accepted.
    rows: usize,
    questions: usize,
    patience: Duration,
}

/// Nobody has asked for these questions, and a script may be waiting for the run to end.
const AFTER_RUN: Limits = Limits { rows: 200, questions: 10, patience: Duration::from_secs(120) };
const ON_REQUEST: Limits = Limits { rows: 2000, questions: usize::MAX, patience: Duration::from_secs(3600) };

#[derive(Clone, Copy)]
enum Answer {
    Yes,
    No,
    Drop,
    /// It stays unanswered.
    Later,
}

/// Asks about what has not been declined before, and names what is left.
pub async fn after_run(mut review: Review, may_use_terminal: bool) {
    let mut due = review.proposals().to_vec();
    due.retain(|proposal| !review.was_declined(proposal));
    if !due.is_empty()
        && may_use_terminal
        && person_is_there()
        && !review.is_project_in_use()
        && let Err(error) = ask_all(&mut review, due, AFTER_RUN).await
    {
        tracing::warn!("cannot ask on this terminal: {error:#}");
    }
    name_the_rest(&review);
}

pub async fn on_request(mut review: Review) -> Result<()> {
    let all = review.proposals().to_vec();
    ask_all(&mut review, all, ON_REQUEST).await?;
    name_the_rest(&review);
    Ok(())
}

/// The file's name, and where the version is.
pub fn describe(proposal: &Proposal, project: Option<&Path>) -> (String, String) {
    let place = match &proposal.source {
        Source::Held => "held in git".into(),
        Source::SetAside(file) => format!("set aside as {}", name(file, project)),
        Source::Branch(branch) => format!("on the branch {branch}"),
    };
    (name(&proposal.path, project), place)
}

fn name_the_rest(review: &Review) {
    let mut paths = Vec::from_iter(review.proposals().iter().map(|it| it.path.clone()));
    paths.sort();
    paths.dedup();
    let has = |is_kind: fn(&Source) -> bool| review.proposals().iter().any(|it| is_kind(&it.source));
    let mut line = format!("new versions wait for `tollgate review`: {}", names(&paths, review.project()));
    if has(|source| *source == Source::Held) {
        line += ". Until then git refuses a pull or checkout that would overwrite yours";
    }
    if has(|source| matches!(source, Source::Branch(_))) {
        line += ". Review before you check out or merge a branch that a run has made";
    }
    if !paths.is_empty() {
        tracing::warn!("{line}");
    }
}

async fn ask_all(review: &mut Review, due: Vec<Proposal>, limits: Limits) -> Result<()> {
    let (mut signals, mut prompt) = (Signals::listen()?, Prompt::open().await?);
    for proposal in due.iter().take(limits.questions) {
        // An earlier answer may have dealt with it.
        if !review.proposals().contains(proposal) {
            continue;
        }
        let (change, described) = (review.change(proposal), describe(proposal, review.project()));
        let question = ask(&mut prompt, (&proposal.source, &described), &change, limits.rows);
        let answer = tokio::select! {
            answer = tokio::time::timeout(limits.patience, question) => answer.ok().transpose()?.flatten(),
            () = async { while signals.next().await.is_none() {} } => None,
        };
        let Some(answer) = answer else { return Ok(prompt.say("").await?) };
        let done = match answer {
            Answer::Later => continue,
            Answer::Yes => tasks::run_blocking(|| review.accept(proposal, &change)),
            Answer::No => review.decline(proposal),
            Answer::Drop => tasks::run_blocking(|| review.discard(proposal)),
        };
        let said = match done {
            Ok(()) => outcome(answer, &proposal.source).into(),
            Err(error) => format!("That failed for {}: {error:#}", described.0),
        };
        prompt.say(&said).await?;
    }
    Ok(())
}

/// None if the user wants no more questions.
async fn ask(
    prompt: &mut Prompt,
    (source, (path, place)): (&Source, &(String, String)),
    change: &Change,
    max_rows: usize,
) -> Result<Option<Answer>> {
    prompt.say("").await?;
    prompt.say(&format!("tollgate: {path} runs outside the sandbox, and has a new version, {place}")).await?;
    let lines = diff(change);
    let rows = lines.iter().flatten().flat_map(|line| prompt.quoted(line)).take(max_rows + 1);
    let (rows, can_drop) = (Vec::from_iter(rows), !matches!(source, Source::Branch(_)));
    let is_shown = lines.is_some() && rows.len() <= max_rows;
    if is_shown {
        prompt.show(&rows).await?;
    } else if lines.is_some() && max_rows < ON_REQUEST.rows {
        prompt.say(&format!("The change takes over {max_rows} rows, so it is left for later.")).await?;
        return Ok(Some(Answer::Later));
    } else {
        let why = format!(
            "It is a link, is not text or takes over {max_rows} rows, so it cannot be accepted here."
        );
        prompt.say(&why).await?;
    }
    if change.supersedes > 0 {
        let older = count(change.supersedes as u64, "older version");
        prompt.say(&format!("Yes also deletes {older} beside it. No shows the next.")).await?;
    }
    // The start of a long change has scrolled away.
    let size = count(rows.len() as u64, "row");
    let question = match (is_shown, can_drop) {
        (true, true) => format!("Accept the {size} above? Yes, no or drop it [y/N/d]"),
        (true, false) => format!("Accept the {size} above? [y/N]"),
        (false, true) => "Leave it, or drop it? [N/d]".into(),
        (false, false) => return Ok(Some(Answer::No)),
    };
    loop {
        match prompt.ask(&question).await?.as_deref() {
            None => return Ok(None),
            Some("y" | "yes") if is_shown => return Ok(Some(Answer::Yes)),
            Some("d" | "drop") if can_drop => return Ok(Some(Answer::Drop)),
            Some("" | "n" | "no") => return Ok(Some(Answer::No)),
            Some(_) => {}
        }
    }
}

/// None unless the new version is text.
fn diff(Change { old, new, .. }: &Change) -> Option<Vec<String>> {
    let Content::File(bytes, is_executable) = new else { return None };
    let new = str::from_utf8(bytes).ok()?;
    let mut lines = Vec::from_iter(old.is_none().then(|| "new file".to_owned()));
    if *is_executable != matches!(old, Some(Content::File(_, true))) {
        lines.push(if *is_executable { "becomes executable" } else { "is no longer executable" }.into());
    }
    let old = match old {
        Some(Content::File(bytes, _)) => String::from_utf8_lossy(bytes).into_owned(),
        Some(Content::Link(target)) => format!("(a link to {})\n", target.display()),
        None => String::new(),
    };
    // Only at a line feed, so that a carriage return is spelled out.
    let [old, new] = [&*old, new].map(|text| Vec::from_iter(text.split_inclusive('\n')));
    let compared = TextDiff::configure().timeout(COMPARE_FOR).diff_slices(&old, &new);
    for hunk in compared.grouped_ops(CONTEXT_LINES) {
        lines.extend(hunk.first().map(|first| format!("@@ line {}", first.new_range().start + 1)));
        for change in hunk.iter().flat_map(|operation| compared.iter_changes(operation)) {
            let line: &str = change.value();
            let line = line.strip_suffix('\n').unwrap_or(line);
            // The user's own lines may hold keys. A new line is never masked, or code could hide as a key.
            let line = if change.tag() == ChangeTag::Insert { line.into() } else { redact::text(line) };
            lines.push(format!("{}{line}", change.tag()));
        }
    }
    Some(lines)
}

fn outcome(answer: Answer, source: &Source) -> &'static str {
    match (answer, source) {
        (Answer::Yes, Source::Branch(_)) => "Accepted. It takes effect when that branch is checked out.",
        (Answer::Yes, _) => "Accepted.",
        (Answer::Drop, Source::Held) => {
            "Dropped. git now shows your version as a change. Add and commit it next: until then a stash or a checkout \
             can put the other in place."
        }
        (Answer::Drop, _) => "Dropped.",
        (_, Source::Held) => {
            "Yours stays, read-only. git still has the new version, and a push would send it. To be rid of it, answer d in \
             `tollgate review`, or take the run back with `tollgate undo` before you change the repository."
        }
        (_, Source::SetAside(_)) => "It stays set aside. To be rid of it, delete that file.",
        (_, Source::Branch(_)) => {
            "That branch still has it, and your checkout or merge would put it in place. To be rid of it, take the \
             run back with `tollgate undo` before you change the repository, or delete the branch if the run made it."
        }
    }
}
