//! One approval, put to the person at a terminal.

use std::io;
use std::time::Duration;

use anyhow::Result;

use super::device::Terminal;
use super::typing::{Key, Keys};
use crate::approval::{Answer, Approval, Decider, Scope, State, card, decide, quorum};
use crate::base::text::{count, visible};
use crate::control::Control;

/// The choices appear once no key has come for this long, so that none typed for something else answers.
const QUIET: Duration = Duration::from_millis(500);
/// How long a pause ends a line that was being typed when its call was closed elsewhere.
const ABANDONED_AFTER: Duration = Duration::from_secs(5);
/// A longer request is shown on demand, since printing it could take minutes.
const MAX_ROWS: usize = 2000;
const BAR: &str = "  | ";

pub enum Outcome {
    /// Decided here.
    Answered,
    /// Decided elsewhere, or expired.
    Closed,
    Skipped,
    /// By this control key.
    Interrupted(u8),
}

/// The terminal must be raw, and nothing else may use it meanwhile.
pub async fn ask(terminal: &Terminal, control: &Control, id: &str, decider: Decider) -> Result<Outcome> {
    let approval = control.approval(id).await?;
    if approval.state != State::Pending {
        return Ok(Outcome::Closed);
    }
    let mut dialogue = Dialogue {
        terminal,
        approval: &approval,
        keys: Keys::default(),
        line: Vec::new(),
        wants_reason: false,
    };
    dialogue.show(MAX_ROWS).await?;
    let (outcome, ending) = tokio::select! {
        answer = dialogue.answer() => match answer {
            Ok(answer) => match control.decide(id, answer, decider).await {
                Ok(decided) => (Outcome::Answered, format!("{id}: {}", decide::outcome(&decided))),
                Err(error) => (Outcome::Closed, format!("{error:#}")),
            },
            Err(Unanswered::Skipped) => {
                let later = format!("{id}: skipped; `tollgate approvals approve {id}` still releases it\n\n");
                return Ok(terminal.say(&later).await.map(|()| Outcome::Skipped)?);
            }
            Err(Unanswered::Interrupted(key)) => {
                return Ok(terminal.say("\n").await.map(|()| Outcome::Interrupted(key))?);
            }
            Err(Unanswered::Failed(error)) => return Err(error.into()),
        },
        closed = closed_elsewhere(control, id) => {
            terminal.say("\n").await?;
            (Outcome::Closed, format!("{id}: {}", decide::outcome(&closed?)))
        }
    };
    terminal.say(&format!("{}\n", visible(&ending))).await?;
    match dialogue.finish_line().await {
        Err(Unanswered::Interrupted(key)) => return Ok(Outcome::Interrupted(key)),
        Err(Unanswered::Failed(error)) => return Err(error.into()),
        Ok(()) | Err(Unanswered::Skipped) => terminal.say("\n").await?,
    }
    // It may now wait for somebody else, and must not be put to this person again.
    Ok(if quorum::is_needed(&approval.question.concerns) { Outcome::Skipped } else { outcome })
}

async fn closed_elsewhere(control: &Control, id: &str) -> Result<Approval> {
    let mut pending = control.pending().await?;
    while pending.iter().any(|one| one.id == id) {
        pending = control.queue_changed(&pending).await?;
    }
    control.approval(id).await
}

enum Unanswered {
    Skipped,
    Interrupted(u8),
    Failed(io::Error),
}

impl From<io::Error> for Unanswered {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

struct Dialogue<'a> {
    terminal: &'a Terminal,
    approval: &'a Approval,
    keys: Keys,
    /// What has been typed at the current prompt.
    line: Vec<char>,
    wants_reason: bool,
}

impl Dialogue<'_> {
    async fn show(&self, max_rows: usize) -> io::Result<()> {
        let (columns, height) = self.terminal.size();
        let card = card::text(self.approval);
        let mut rows = card.lines().flat_map(|line| wrapped(line, columns));
        let mut text = "\x07\n\x1b[1mtollgate: a call needs your approval\x1b[0m\n".to_owned();
        text.extend(rows.by_ref().take(max_rows).map(|row| row + "\n"));
        if let left @ 1.. = rows.count() {
            text += &format!("NOT SHOWN: {} more. Answer v to view them.\n", count(left as u64, "line"));
        }
        if text.lines().count() + 4 > height {
            text += &format!("Scroll up for the start of: {}\n", visible(&self.approval.question.summary));
        }
        self.terminal.say(&text).await
    }

    /// Only a line that stands alone approves: begun at the prompt, after a pause, with no text behind it.
    async fn answer(&mut self) -> Result<Answer, Unanswered> {
        let covered = card::covered(self.approval);
        let mut choices = "  y  approve once\n".to_owned();
        choices.extend(covered.iter().map(|what| format!("  r  approve for the rest of the run: {what}\n")));
        choices += "  n  deny, with a reason\n  s  skip for now\n";
        let prompt = if covered.is_none() { "Approve? [y/n/s] " } else { "Approve? [y/r/n/s] " };
        while !self.is_denied_early().await? {
            self.terminal.say(&std::mem::take(&mut choices)).await?;
            let was_mid_line = self.terminal.is_mid_line();
            if was_mid_line && self.line.is_empty() {
                self.terminal.say("You were typing. To approve, first end that line with Enter.\n").await?;
            }
            let line = self.read_line(prompt, Duration::MAX).await?.to_lowercase();
            let is_alone = !was_mid_line && !self.keys.has_text();
            match line.as_str() {
                "y" | "yes" if is_alone => return Ok(Answer::Approve { scope: Scope::Once }),
                "r" | "run" if is_alone && covered.is_some() => {
                    return Ok(Answer::Approve { scope: Scope::Run });
                }
                denial if is_denial(denial) => break,
                "s" | "skip" => return Err(Unanswered::Skipped),
                "v" => self.show(usize::MAX).await?,
                _ => self.terminal.say("Type one of the letters, then Enter.\n").await?,
            }
        }
        self.wants_reason = true;
        let reason = self.read_line("Reason, for the agent to read (optional): ", Duration::MAX).await?;
        self.wants_reason = false;
        Ok(Answer::Deny { reason: Some(reason).filter(|reason| !reason.is_empty()) })
    }

    /// Waits for a pause in the typing and drops what was typed, unless it starts with a denial. That is safe to
    /// take early, and the keys that follow it are its reason.
    async fn is_denied_early(&mut self) -> Result<bool, Unanswered> {
        // None once it cannot become a denial.
        let mut start = (!self.terminal.is_mid_line()).then(String::new);
        while let Some(key) = self.next_key(QUIET).await? {
            start = match (key, start) {
                (Key::Enter, Some(line)) if is_denial(&line) => return Ok(true),
                (Key::Text(c), Some(line)) => {
                    Some(format!("{line}{}", c.to_ascii_lowercase())).filter(|line| is_denial(line))
                }
                _ => None,
            };
        }
        self.line = start.unwrap_or_default().chars().collect();
        Ok(false)
    }

    /// Takes the rest of a line whose call has closed, which would otherwise reach the agent or the next question.
    async fn finish_line(&mut self) -> Result<(), Unanswered> {
        if self.wants_reason || !self.line.is_empty() {
            let what = if self.wants_reason { "reason" } else { "answer" };
            self.read_line(&format!("Your {what} was not sent: "), ABANDONED_AFTER).await?;
        }
        Ok(())
    }

    /// None if no key comes within `patience`.
    async fn next_key(&mut self, patience: Duration) -> Result<Option<Key>, Unanswered> {
        loop {
            match self.keys.pop() {
                Some(Key::Control(key)) => return Err(Unanswered::Interrupted(key)),
                Some(key) => return Ok(Some(key)),
                None => match tokio::time::timeout(patience, self.terminal.read()).await {
                    Ok(bytes) => self.keys.feed(&bytes?),
                    Err(_) => return Ok(None),
                },
            }
        }
    }

    /// Goes on from what has been typed so far, until Enter or a pause of `patience`.
    async fn read_line(&mut self, prompt: &str, patience: Duration) -> Result<String, Unanswered> {
        const RUB_OUT: &str = "\x08 \x08";
        self.terminal.say(&format!("\x1b[1m{prompt}\x1b[0m{}", String::from_iter(&self.line))).await?;
        loop {
            let echo = match self.next_key(patience).await? {
                None | Some(Key::Enter | Key::Control(_)) => break,
                Some(Key::Erase) => RUB_OUT.repeat(self.line.pop().map_or(0, width)),
                Some(Key::EraseLine) => RUB_OUT.repeat(self.line.drain(..).map(width).sum()),
                Some(Key::Text(_)) if self.line.len() >= decide::MAX_REASON => "\x07".into(),
                Some(Key::Text(c)) => {
                    self.line.push(c);
                    c.into()
                }
            };
            self.terminal.say(&echo).await?;
        }
        self.terminal.say("\n").await?;
        Ok(String::from_iter(self.line.drain(..)).trim().to_owned())
    }
}

fn is_denial(line: &str) -> bool {
    matches!(line, "n" | "no")
}

/// At least the columns that it takes, for all but a few rare characters.
fn width(c: char) -> usize {
    if c < '\u{1100}' { 1 } else { 2 }
}

/// Breaks a line of the request before the terminal would, so that no part of it stands without its bar.
fn wrapped(line: &str, columns: usize) -> Vec<String> {
    let Some(content) = line.strip_prefix(BAR) else { return vec![line.to_owned()] };
    let (mut rows, mut row, mut used) = (Vec::new(), BAR.to_owned(), BAR.len());
    for c in content.replace('\t', "    ").chars() {
        if used + width(c) > columns.max(20) {
            rows.push(std::mem::replace(&mut row, "  : ".to_owned()));
            used = BAR.len();
        }
        row.push(c);
        used += width(c);
    }
    rows.push(row);
    rows
}
