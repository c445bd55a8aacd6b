//! One approval, put to the person on the whole screen, in place of a program that owns it.

use std::io;
use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use super::choices::{ADVICE, Choice, Choices, REASON_PROMPT};
use super::device::Terminal;
use super::layout::{BAR, card_rows, clip, tail, text_width, wrap};
use super::question::{ABANDONED_AFTER, Outcome, QUIET, closed_elsewhere};
use super::screen::{BEGIN_FRAME, END_FRAME, bar};
use super::typing::{Key, Keys};
use crate::approval::{Answer, Approval, Decider, State, card, decide};
use crate::base::text::{count, visible};
use crate::control::Control;

/// An escape with nothing behind it for this long is the Esc key.
const ESCAPE_ALONE: Duration = Duration::from_millis(100);
/// How long the news that a call was closed elsewhere stays up, if no key is pressed.
const NEWS_STAYS: Duration = Duration::from_secs(2);
const MAX_ROWS: usize = 100_000;
/// How the parts of a card start whose lines are added or removed.
const DIFF_TITLES: [&str; 2] = ["Change", "New content"];
const ESC: u8 = 0x1b;

/// The screen must have been cleared for it. `behind` is the number of calls that wait after this one.
pub async fn ask(
    terminal: &Terminal,
    control: &Control,
    id: &str,
    decider: Decider,
    behind: usize,
) -> Result<Outcome> {
    let approval = control.approval(id).await?;
    if approval.state != State::Pending {
        return Ok(Outcome::Closed);
    }
    let mut page = Page::new(terminal, &approval, behind)?;
    let (outcome, news, stays) = tokio::select! {
        answer = page.answer() => match answer? {
            Err(unanswered) => return Ok(unanswered),
            Ok(answer) => match control.decide(id, answer, decider).await {
                Ok(decided) if decided.state != State::Pending => return Ok(Outcome::Answered),
                Ok(decided) => (Outcome::Voted, decide::outcome(&decided), ABANDONED_AFTER),
                Err(error) => (Outcome::Closed, format!("{error:#}"), ABANDONED_AFTER),
            },
        },
        closed = closed_elsewhere(control, id) => {
            (Outcome::Closed, format!("No longer waiting: {}", decide::outcome(&closed?)), NEWS_STAYS)
        }
    };
    let is_typing = page.stage == Stage::Reason || !page.line.is_empty();
    page.tell(&news, if is_typing { ABANDONED_AFTER } else { stays }).await?;
    Ok(outcome)
}

#[derive(PartialEq)]
enum Stage {
    /// No key counts until there has been a pause in the typing.
    Settling,
    Choosing,
    Reason,
    Told(String),
}

struct Page<'a> {
    terminal: &'a Terminal,
    approval: &'a Approval,
    choices: Choices,
    behind: usize,
    resized: Signal,
    keys: Keys,
    typed_at: Instant,
    stage: Stage,
    line: String,
    /// Whether some of the line was pasted, or came before the prompt.
    is_stray: bool,
    wants_advice: bool,
    /// Whether the request is shown as it is sent, and not laid out.
    is_raw: bool,
    /// The card, as broken for this many columns.
    card: (usize, Vec<String>),
    /// The first row of the card that is shown, and how many fit.
    top: usize,
    height: usize,
}

impl<'a> Page<'a> {
    fn new(terminal: &'a Terminal, approval: &'a Approval, behind: usize) -> io::Result<Self> {
        Ok(Self {
            terminal,
            approval,
            choices: Choices::of(approval),
            behind,
            resized: signal(SignalKind::window_change())?,
            keys: Keys::default(),
            typed_at: Instant::now(),
            stage: Stage::Settling,
            line: String::new(),
            is_stray: false,
            wants_advice: false,
            is_raw: false,
            card: (0, Vec::new()),
            top: 0,
            height: 1,
        })
    }

    /// Only a line that was typed at the prompt, with no text behind it, decides.
    async fn answer(&mut self) -> io::Result<Result<Answer, Outcome>> {
        loop {
            let patience = (self.stage == Stage::Settling).then_some(QUIET);
            match self.next_key(patience).await? {
                None => self.stage = Stage::Choosing,
                Some(Key::Escape | Key::Hotkey) => return Ok(Err(Outcome::Interrupted(ESC))),
                Some(Key::Control(key)) => return Ok(Err(Outcome::Interrupted(key))),
                Some(Key::Enter) => {
                    let line = std::mem::take(&mut self.line);
                    let is_alone = !std::mem::take(&mut self.is_stray) && !self.keys.has_text();
                    let choice = self.choices.named(&line).filter(|_| self.stage == Stage::Choosing);
                    self.wants_advice = false;
                    match choice {
                        _ if self.stage == Stage::Reason => {
                            let reason = Some(line.trim().to_owned()).filter(|reason| !reason.is_empty());
                            return Ok(Ok(Answer::Deny { reason }));
                        }
                        Some(Choice::Approve(scope)) if is_alone => return Ok(Ok(Answer::Approve { scope })),
                        Some(Choice::Deny) => self.stage = Stage::Reason,
                        Some(Choice::Skip) => return Ok(Err(Outcome::Skipped)),
                        _ => self.wants_advice = true,
                    }
                }
                Some(key) => self.edit(&key),
            }
        }
    }

    /// Shows how the question ended. Keys that were meant for it go on being taken, so that the program gets none.
    async fn tell(&mut self, news: &str, stays: Duration) -> io::Result<()> {
        (self.stage, self.typed_at) = (Stage::Told(visible(news).into_owned()), Instant::now());
        while !matches!(
            self.next_key(Some(stays)).await?,
            None | Some(Key::Enter | Key::Escape | Key::Control(_))
        ) {}
        Ok(())
    }

    fn edit(&mut self, key: &Key) {
        match key {
            Key::Text(' ') if self.line.is_empty() && self.stage != Stage::Reason => self.top += self.height,
            Key::Text(c) if self.line.chars().count() < decide::MAX_REASON => {
                self.line.push(*c);
                self.is_stray |= self.stage == Stage::Settling;
            }
            Key::Paste => self.is_stray = true,
            Key::Erase | Key::EraseLine => {
                let kept = self.line.char_indices().last().filter(|_| *key == Key::Erase);
                self.line.truncate(kept.map_or(0, |(at, _)| at));
                self.is_stray &= !self.line.is_empty();
            }
            Key::Tab => (self.is_raw, self.top, self.card.0) = (!self.is_raw, 0, 0),
            Key::Up => self.top = self.top.saturating_sub(1),
            Key::Down => self.top += 1,
            Key::PageUp => self.top = self.top.saturating_sub(self.height),
            Key::PageDown => self.top += self.height,
            Key::Home => self.top = 0,
            Key::End => self.top = self.card.1.len(),
            _ => {}
        }
    }

    /// Draws the page whenever it has to wait. None once nothing has been typed for `patience`.
    async fn next_key(&mut self, patience: Option<Duration>) -> io::Result<Option<Key>> {
        loop {
            if let Some(key) = self.keys.pop() {
                return Ok(Some(key));
            }
            let frame = self.frame();
            self.terminal.write(frame.as_bytes()).await?;
            tokio::select! {
                biased;
                bytes = self.terminal.read() => {
                    self.keys.feed(&bytes?);
                    self.typed_at = Instant::now();
                }
                () = sleep_until(self.typed_at + ESCAPE_ALONE), if self.keys.ends_in_escape() => {
                    return Ok(Some(Key::Escape));
                }
                () = sleep_until(self.typed_at + patience.unwrap_or_default()), if patience.is_some() => {
                    return Ok(None);
                }
                _ = self.resized.recv() => {}
            }
        }
    }

    /// A title, as much of the card as fits, a rule, the choices and the prompt.
    fn frame(&mut self) -> String {
        let (columns, rows) = self.terminal.size();
        if self.card.0 != columns {
            self.card = (columns, self.lay_out(columns));
        }
        let mut footer = match &self.stage {
            Stage::Told(news) => wrap("", news, columns),
            Stage::Reason => wrap("", REASON_PROMPT.trim_end(), columns),
            Stage::Settling | Stage::Choosing => self.choices.rows(columns),
        };
        // In a small window the choices scroll with the card, so that neither is cut.
        let overflow = if footer.len() + 3 > rows * 2 / 3 { std::mem::take(&mut footer) } else { Vec::new() };
        footer.extend(self.wants_advice.then(|| clip(ADVICE, columns)));
        footer.push(self.prompt(columns));

        let length = self.card.1.len() + overflow.len();
        self.height = rows.saturating_sub(footer.len() + 2).clamp(1, length.max(1));
        self.top = self.top.min(length.saturating_sub(self.height));
        let body = self.card.1.iter().chain(&overflow).skip(self.top).take(self.height).cloned();
        let rule = self.rule(length.saturating_sub(self.top + self.height), columns);
        let lines: Vec<_> =
            [self.title(columns)].into_iter().chain(body).chain([rule]).chain(footer).collect();

        let mut frame = BEGIN_FRAME.to_owned();
        for (at, line) in lines.iter().skip(lines.len().saturating_sub(rows)).enumerate() {
            frame += &format!("\x1b[{};1H\x1b[2K{line}", at + 1);
        }
        let cursor = if matches!(self.stage, Stage::Choosing | Stage::Reason) { 'h' } else { 'l' };
        frame + &format!("\x1b[J\x1b[?25{cursor}{END_FRAME}")
    }

    fn lay_out(&self, columns: usize) -> Vec<String> {
        let text = match self.approval.request.as_ref().filter(|_| self.is_raw) {
            Some(request) => {
                format!(
                    "The request as it is sent\n{BAR}{}",
                    card::request_text(request).replace('\n', &format!("\n{BAR}"))
                )
            }
            None => card::text(self.approval),
        };
        let mut is_diff = false;
        let mut all = text.lines().enumerate().flat_map(|(at, line)| {
            let style = match line.strip_prefix(BAR) {
                None => {
                    is_diff = DIFF_TITLES.iter().any(|title| line.starts_with(title));
                    if at == 0 { "\x1b[1m" } else { "" }
                }
                Some(line) if is_diff && line.starts_with("+ ") => "\x1b[32m",
                Some(line) if is_diff && line.starts_with("- ") => "\x1b[31m",
                Some(_) => "",
            };
            card_rows(line, columns).into_iter().map(move |row| format!("{style}{row}\x1b[0m"))
        });
        let mut rows: Vec<_> = all.by_ref().take(MAX_ROWS).collect();
        if let left @ 1.. = all.count() {
            let (left, id) = (count(left as u64, "line"), &self.approval.id);
            rows.extend(wrap(
                "",
                &format!("NOT SHOWN: {left} more. See `tollgate approvals show {id}`."),
                columns,
            ));
        }
        rows
    }

    fn title(&self, columns: usize) -> String {
        let place = if self.behind > 0 { format!(" (1 of {})", self.behind + 1) } else { String::new() };
        let other = if self.is_raw { "laid out" } else { "raw" };
        match columns {
            76.. => bar(
                &format!(" tollgate: a call needs your approval{place}"),
                &format!(" Tab: {other}  Esc: back "),
                columns,
            ),
            46.. => bar(&format!(" tollgate{place}"), &format!(" Tab: {other}  Esc: back "), columns),
            _ => bar(&format!(" tollgate{place}"), " Esc: back ", columns),
        }
    }

    fn rule(&self, below: usize, columns: usize) -> String {
        let note = match (self.top, below) {
            (0, 0) => String::new(),
            (above, 0) => format!(" {} above: Up or PgUp ", count(above as u64, "line")),
            (_, below) => format!(" {} below: Down or Space ", count(below as u64, "more line")),
        };
        let note = clip(&note, columns.saturating_sub(2));
        let rest = "─".repeat(columns.saturating_sub(2 + text_width(&note)));
        format!("──\x1b[1m{note}\x1b[0m{rest}")
    }

    fn prompt(&self, columns: usize) -> String {
        let prompt = match self.stage {
            Stage::Settling => return String::new(),
            Stage::Told(_) => return clip("Press Enter to go on.", columns),
            Stage::Choosing => self.choices.prompt(),
            Stage::Reason => "> ".into(),
        };
        format!("\x1b[1m{prompt}\x1b[0m{}", tail(&self.line, columns.saturating_sub(prompt.len() + 1)))
    }
}
