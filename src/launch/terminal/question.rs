//! One approval, put to the person at a terminal.

use std::io;
use std::time::Duration;

use anyhow::Result;

use super::choices::{ADVICE, Choice, Choices, REASON_PROMPT};
use super::device::Terminal;
use super::layout::{card_rows, width};
use super::typing::{Key, Keys};
use crate::approval::{Answer, Approval, Decider, State, card, decide, quorum};
use crate::base::text::{count, visible};
use crate::control::Control;

/// The choices appear once no key has come for this long, so that none typed for something else answers.
pub(super) const QUIET: Duration = Duration::from_millis(500);
/// How long a pause ends a line that was being typed when its call was closed elsewhere.
pub(super) const ABANDONED_AFTER: Duration = Duration::from_secs(5);
/// A longer request is shown on demand, since printing it could take minutes.
const MAX_ROWS: usize = 2000;

pub enum Outcome {
    /// Decided here.
    Answered,
    /// Decided elsewhere, or expired.
    Closed,
    /// Answered here, and waiting for somebody else.
    Voted,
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
        is_pasted: false,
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
    Ok(if quorum::is_needed(&approval.question.concerns) { Outcome::Voted } else { outcome })
}

pub(super) async fn closed_elsewhere(control: &Control, id: &str) -> Result<Approval> {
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
    is_pasted: bool,
    wants_reason: bool,
}

impl Dialogue<'_> {
    async fn show(&self, max_rows: usize) -> io::Result<()> {
        let (columns, height) = self.terminal.size();
        let card = card::text(self.approval);
        let mut rows = card.lines().flat_map(|line| card_rows(line, columns));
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
        let choices = Choices::of(self.approval);
        let mut list = choices.rows(self.terminal.size().0).join("\n") + "\n";
        while !self.is_denied_early().await? {
            self.terminal.say(&std::mem::take(&mut list)).await?;
            let was_mid_line = self.terminal.is_mid_line();
            if was_mid_line && self.line.is_empty() {
                self.terminal.say("You were typing. To approve, first end that line with Enter.\n").await?;
            }
            let line = self.read_line(&choices.prompt(), Duration::MAX).await?;
            let is_alone = !std::mem::take(&mut self.is_pasted) && !was_mid_line && !self.keys.has_text();
            match choices.named(&line) {
                Some(Choice::Approve(scope)) if is_alone => return Ok(Answer::Approve { scope }),
                Some(Choice::Deny) => break,
                Some(Choice::Skip) => return Err(Unanswered::Skipped),
                _ if line.eq_ignore_ascii_case("v") => self.show(usize::MAX).await?,
                _ => self.terminal.say(&format!("{ADVICE}\n")).await?,
            }
        }
        self.wants_reason = true;
        let reason = self.read_line(REASON_PROMPT, Duration::MAX).await?;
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
                Some(key) => {
                    self.is_pasted |= key == Key::Paste;
                    continue;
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
