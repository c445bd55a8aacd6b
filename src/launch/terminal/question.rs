//! One approval, put to the person at a terminal.

use std::io;
use std::time::Duration;

use anyhow::Result;

use super::device::Terminal;
use super::typing::{Key, Keys};
use crate::admin::control::Control;
use crate::approval::{Answer, Approval, Decider, Scope, State, card, desk, quorum};
use crate::base::text::{count, visible};

/// The choices appear once no key has come for this long, so that none typed for something else answers.
const QUIET: Duration = Duration::from_millis(500);
/// A longer request is shown on demand, since printing it could take minutes.
const MAX_ROWS: usize = 2000;
const BAR: &str = "  | ";

pub enum Outcome {
    /// Decided here or elsewhere, or expired.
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
    let mut dialogue = Dialogue { terminal, approval: &approval, keys: Keys::default() };
    dialogue.show(MAX_ROWS).await?;
    let ending = tokio::select! {
        answer = dialogue.answer() => match answer {
            Ok(answer) => match control.decide(id, answer, decider).await {
                Ok(decided) => format!("{id}: {}", desk::outcome(&decided)),
                Err(error) => format!("{error:#}"),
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
            format!("{id}: {}", desk::outcome(&closed?))
        }
    };
    terminal.say(&format!("{}\n\n", visible(&ending))).await?;
    // It may now wait for somebody else, and must not be put to this person again.
    Ok(if quorum::is_needed(&approval.question.concerns) { Outcome::Skipped } else { Outcome::Closed })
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

    async fn answer(&mut self) -> Result<Answer, Unanswered> {
        self.wait_for_quiet().await?;
        let covered = card::covered(self.approval);
        let mut choices = "  y  approve once\n".to_owned();
        choices.extend(covered.iter().map(|what| format!("  r  approve for the rest of the run: {what}\n")));
        self.terminal.say(&format!("{choices}  n  deny, with a reason\n  s  skip for now\n")).await?;
        let prompt = if covered.is_none() { "Approve? [y/n/s] " } else { "Approve? [y/r/n/s] " };
        loop {
            match self.line(prompt).await?.to_lowercase().as_str() {
                "y" | "yes" => return Ok(Answer::Approve { scope: Scope::Once }),
                "r" | "run" if covered.is_some() => return Ok(Answer::Approve { scope: Scope::Run }),
                "n" | "no" => {
                    let reason = self.line("Reason, for the agent to read (optional): ").await?;
                    return Ok(Answer::Deny { reason: Some(reason).filter(|reason| !reason.is_empty()) });
                }
                "s" | "skip" => return Err(Unanswered::Skipped),
                "v" => self.show(usize::MAX).await?,
                _ => self.terminal.say("Type one of the letters, then Enter.\n").await?,
            }
        }
    }

    async fn wait_for_quiet(&mut self) -> Result<(), Unanswered> {
        while let Ok(early) = tokio::time::timeout(QUIET, self.terminal.read()).await {
            self.keys.feed(&early?);
            while let Some(key) = self.keys.pop() {
                if let Key::Control(key) = key {
                    return Err(Unanswered::Interrupted(key));
                }
            }
        }
        Ok(())
    }

    async fn line(&mut self, prompt: &str) -> Result<String, Unanswered> {
        const RUB_OUT: &str = "\x08 \x08";
        self.terminal.say(&format!("\x1b[1m{prompt}\x1b[0m")).await?;
        let mut line = Vec::new();
        loop {
            let echo = match self.keys.pop() {
                None => {
                    self.keys.feed(&self.terminal.read().await?);
                    continue;
                }
                Some(Key::Control(key)) => return Err(Unanswered::Interrupted(key)),
                Some(Key::Enter) => break,
                Some(Key::Erase) => RUB_OUT.repeat(line.pop().map_or(0, width)),
                Some(Key::EraseLine) => RUB_OUT.repeat(line.drain(..).map(width).sum()),
                Some(Key::Text(_)) if line.len() >= desk::MAX_REASON => "\x07".into(),
                Some(Key::Text(c)) => {
                    line.push(c);
                    c.into()
                }
            };
            self.terminal.say(&echo).await?;
        }
        self.terminal.say("\n").await?;
        Ok(String::from_iter(line).trim().to_owned())
    }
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
