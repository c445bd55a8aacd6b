//! Standing between the person's terminal and the agent's pty, and stepping in when a call is held.

use std::io::{self, IsTerminal};
use std::os::fd::BorrowedFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::fs::{FileType, fstat};
use rustix::stdio::{stderr, stdin, stdout};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::asking::Asking;
use super::device::{CTRL_C, CTRL_D, CTRL_Z, Pty, Terminal};
use super::pipe::Pipes;
use super::question::{self, Outcome};
use super::queue::Queue;
use super::screen::{Screen, Status};
use super::typing::InputFilter;
use super::{notification, overlay};
use crate::base::process::standard_terminal;
use crate::base::text::visible;
use crate::launch::process::Stops;

const LOOK_EVERY: Duration = Duration::from_millis(150);
/// A question waits for a pause this long in the typing. Until then keys still go to the agent.
const PAUSE_IN_TYPING: Duration = Duration::from_millis(250);
/// How long the agent gets to act on Ctrl-C or Ctrl-Z before the next question.
const TIME_TO_STOP: Duration = Duration::from_secs(2);
/// Keys that the agent has not read yet. Beyond this they wait in the terminal.
const MAX_TYPED: usize = 1 << 20;

pub struct Relay {
    terminal: Terminal,
    pty: Pty,
    pipes: Pipes,
    screen: Screen,
    filter: InputFilter,
    typed: Vec<u8>,
    is_hung_up: bool,
    ask_from: Instant,
    queue: Queue,
    /// Whether the hotkey has just been pressed.
    wants_overlay: bool,
    /// Whether the agent has written anything since the last look.
    has_written: bool,
}

impl Relay {
    /// None where no person is at a terminal: in the background, or with input from /dev/null.
    pub fn open() -> io::Result<Option<Self>> {
        let is_device = FileType::from_raw_mode(fstat(stdin())?.st_mode) == FileType::CharacterDevice;
        let stream = standard_terminal();
        let terminal = stream.filter(|_| stdin().is_terminal() || !is_device).map(Terminal::open);
        let Some(terminal) = terminal.and_then(Result::ok).filter(|it| !it.is_in_background()) else {
            return Ok(None);
        };
        Ok(Some(Self {
            pty: Pty::like(&terminal)?,
            screen: Screen::new(terminal.size()),
            terminal,
            pipes: Pipes::default(),
            filter: InputFilter::default(),
            typed: Vec::new(),
            is_hung_up: false,
            ask_from: Instant::now(),
            queue: Queue::default(),
            wants_overlay: false,
            has_written: false,
        }))
    }

    /// Gives the command the pty for each stream that is a terminal. The others stay redirected.
    pub fn connect(&mut self, command: &mut Command) -> io::Result<()> {
        let mut replace = |stream: BorrowedFd<'_>, is_output: bool| -> io::Result<Stdio> {
            if stream.is_terminal() {
                return Ok(self.pty.agents_end().try_clone_to_owned()?.into());
            }
            let pipe = if is_output { self.pipes.interpose(stream)? } else { None };
            Ok(pipe.unwrap_or_else(Stdio::inherit))
        };
        command
            .stdin(replace(stdin(), false)?)
            .stdout(replace(stdout(), true)?)
            .stderr(replace(stderr(), true)?);
        self.terminal.is_shared = !self.pipes.is_empty();
        self.screen.has_pipeline = self.terminal.is_shared;
        Ok(())
    }

    /// Relays until `done`, then passes on the last output and gives the terminal back.
    pub async fn run(
        mut self,
        asking: Option<Asking<'_>>,
        stops: Stops,
        done: &CancellationToken,
    ) -> Result<()> {
        let (mut logs, mut resized) = (super::logs::divert(), signal(SignalKind::window_change())?);
        let mut ticks = tokio::time::interval(LOOK_EVERY);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let (mut is_open, mut log_line) = (true, None::<String>);
        self.take_keyboard();
        loop {
            let has_keyboard = self.terminal.is_raw() && !self.is_hung_up;
            tokio::select! {
                () = done.cancelled() => break,
                output = self.pty.read(), if is_open => match output {
                    Ok(output) => self.show(&output).await,
                    // Some systems close a pty when its session ends.
                    Err(_) => is_open = false,
                },
                keys = self.terminal.read(), if has_keyboard && self.typed.len() < MAX_TYPED => self.take(keys),
                written = self.pty.write_some(&self.typed), if !self.typed.is_empty() => {
                    self.typed.drain(..written.unwrap_or(self.typed.len()));
                }
                Some(line) = logs.recv(), if log_line.is_none() => log_line = Some(line),
                _ = resized.recv() => {
                    self.fit().await;
                    self.pty.fit(&self.terminal);
                }
                () = stops.stopped() => {
                    // A full-screen program below the command may still be putting the screen back.
                    tokio::time::sleep(LOOK_EVERY).await;
                    self.show(&self.pty.unread()).await;
                    self.set_status(None).await;
                    self.await_cursor().await;
                    self.terminal.suspend();
                    self.screen.forget();
                    self.take_keyboard();
                    self.ask_from = Instant::now();
                    stops.resume();
                }
                _ = ticks.tick() => {
                    self.take_keyboard();
                    self.fit().await;
                    if !std::mem::take(&mut self.has_written) {
                        self.flush().await;
                    }
                    if let Some(asking) = &asking && let Err(error) = self.attend_all(asking, done).await {
                        tracing::warn!("cannot ask on this terminal: {error:#}");
                    }
                }
            }
            if std::mem::take(&mut self.wants_overlay)
                && let Some(asking) = &asking
                && let Err(error) = self.open_overlay(asking, done).await
            {
                tracing::warn!("cannot ask on this terminal: {error:#}");
            }
            // A program that owns the screen would have the line in the middle of its own drawing.
            if let Some(line) = log_line.take_if(|_| !self.is_full_screen() && !self.screen.is_mid_sequence())
            {
                self.set_status(None).await;
                self.say(&line).await;
                self.screen.forget();
            }
        }
        self.finish(log_line, &mut logs).await;
        Ok(())
    }

    async fn finish(mut self, log_line: Option<String>, logs: &mut mpsc::Receiver<String>) {
        self.set_status(None).await;
        let last = self.screen.pass(&self.pty.unread());
        self.terminal.write(&last).await.ok();
        self.flush().await;
        let tidying = self.screen.tidy();
        self.say(&(tidying + &log_line.unwrap_or_default())).await;
        self.await_cursor().await;
        logs.close();
        while let Ok(line) = logs.try_recv() {
            self.say(&line).await;
        }
        self.terminal.restore();
        self.pipes.finish().await;
    }

    /// A job in the background goes on writing, and gets the keyboard back with `fg`.
    fn take_keyboard(&mut self) {
        if !self.terminal.is_raw() && !self.terminal.is_in_background() {
            self.is_hung_up = self.terminal.make_raw().is_err();
            self.pty.fit(&self.terminal);
        }
    }

    async fn fit(&mut self) {
        if let Some(redrawn) = self.screen.resize(self.terminal.size()) {
            self.terminal.write(redrawn.as_bytes()).await.ok();
            self.locate().await;
        }
    }

    fn take(&mut self, keys: io::Result<Vec<u8>>) {
        self.is_hung_up = keys.is_err();
        let (wants_hotkey, wants_cursor) = (self.screen.has_status(), self.screen.awaits_cursor());
        let input = self.filter.split(&keys.unwrap_or_default(), wants_hotkey, wants_cursor);
        self.typed.extend(input.for_agent);
        self.wants_overlay |= input.has_hotkey;
        if let Some((row, column)) = input.cursor {
            self.screen.cursor_was_at(row, column);
        }
    }

    /// A terminal that has gone away is no failure here: the agent gets its SIGHUP.
    async fn show(&mut self, output: &[u8]) {
        self.locate().await;
        self.has_written = true;
        let shown = self.screen.pass(output);
        self.terminal.write(&shown).await.ok();
    }

    async fn flush(&mut self) {
        let rest = self.screen.flush();
        self.terminal.write(&rest).await.ok();
    }

    /// Only a program in raw mode can get a status line on the main screen, so no other causes a query.
    async fn locate(&mut self) {
        if self.terminal.is_raw() && self.pty.is_raw() {
            let query = self.screen.locate();
            self.terminal.write(query.as_bytes()).await.ok();
        }
    }

    /// The terminal's answer must not be left for the shell to read.
    async fn await_cursor(&mut self) {
        while let Some(patience) = self.screen.report_due_in().filter(|_| !self.is_hung_up)
            && let Ok(keys) = tokio::time::timeout(patience, self.terminal.read()).await
        {
            self.take(keys);
        }
    }

    async fn set_status(&mut self, status: Option<Status>) {
        let drawn = self.screen.set_status(status);
        self.terminal.write(drawn.as_bytes()).await.ok();
    }

    async fn say(&self, text: &str) {
        self.terminal.say(text).await.ok();
    }

    /// Whether the program draws the screen itself, or takes each key as it is typed.
    fn is_full_screen(&self) -> bool {
        self.screen.is_alternate() || self.pty.is_raw()
    }

    fn can_ask(&self) -> bool {
        self.terminal.is_raw() && !self.is_hung_up && !self.is_full_screen()
    }

    /// After an answer the next question follows at once, so that keys typed for it do not go to the agent.
    async fn attend_all(&mut self, asking: &Asking<'_>, done: &CancellationToken) -> Result<()> {
        let mut was_answered = self.attend(asking, done, false).await;
        while let Ok(true) = was_answered {
            was_answered = self.attend(asking, done, true).await;
        }
        // Not between questions: a pipeline's output could then land on top of the next one.
        self.pipes.pause(false);
        was_answered.map(drop)
    }

    /// Asks about the first held call, or shows the status line if the screen is the agent's. True if it was answered.
    async fn attend(
        &mut self,
        asking: &Asking<'_>,
        done: &CancellationToken,
        follows_answer: bool,
    ) -> Result<bool> {
        if Instant::now() < self.ask_from {
            return Ok(false);
        }
        self.update_queue(asking).await;
        if follows_answer {
            self.queue.mark_announced();
        }
        self.announce(asking).await;
        self.update_status().await;
        let first = self.queue.waiting().next().map(|call| call.id.clone());
        let Some(id) = &first.filter(|_| self.can_ask()) else { return Ok(false) };
        // What the agent wrote before it made the call belongs above the question.
        self.show(&self.pty.unread()).await;
        self.pipes.pause(true);
        let outcome = done.run_until_cancelled(self.ask(asking, id, follows_answer)).await;
        let is_answered = matches!(outcome, Some(Ok(Some(Outcome::Answered))));
        match outcome {
            None => self.say("\n").await,
            Some(Ok(None | Some(Outcome::Answered | Outcome::Closed))) => {}
            Some(Ok(Some(Outcome::Interrupted(CTRL_Z)))) => self.typed.push(CTRL_Z),
            Some(passed_over) => {
                self.queue.skip(id);
                if let Some(Outcome::Interrupted(key)) = passed_over?
                    && key != CTRL_D
                {
                    self.typed.push(key);
                }
            }
        }
        if self.typed.iter().any(|key| [CTRL_C, CTRL_Z].contains(key)) {
            self.ask_from = Instant::now() + TIME_TO_STOP;
        }
        Ok(is_answered)
    }

    /// The pty is not read meanwhile, so the agent's output waits. None if this is not the moment after all.
    async fn ask(&mut self, asking: &Asking<'_>, id: &str, follows_answer: bool) -> Result<Option<Outcome>> {
        while !follows_answer
            && let Ok(keys) = tokio::time::timeout(PAUSE_IN_TYPING, self.terminal.read()).await
        {
            self.take(keys);
            let is_urgent = self.typed.iter().any(|key| [CTRL_C, CTRL_Z].contains(key));
            if self.is_hung_up || is_urgent || self.typed.len() >= MAX_TYPED {
                return Ok(None);
            }
        }
        if !self.can_ask() {
            return Ok(None);
        }
        self.terminal.make_raw()?;
        let reset = self.screen.reset();
        self.say(&reset).await;
        question::ask(&self.terminal, asking.control, id, asking.decider()).await.map(Some)
    }

    /// A failing store is reported where it fails.
    async fn update_queue(&mut self, asking: &Asking<'_>) {
        if let Ok(pending) = asking.pending().await {
            self.queue.update(asking.control, &pending).await;
        }
    }

    async fn announce(&mut self, asking: &Asking<'_>) {
        let Some(call) = self.queue.announce() else { return };
        let mut text = self.screen.interrupt().to_owned() + &notification::of(&call.summary);
        if !self.terminal.is_raw() {
            // In the background there is no key to answer with.
            let link = asking.link(&call.id).await;
            text += &format!("\x07tollgate: a call needs approval: {link}\n");
        } else if self.is_full_screen() {
            text += "\x07";
        }
        self.say(&text).await;
    }

    async fn update_status(&mut self) {
        let first = self.queue.waiting().next().filter(|_| self.terminal.is_raw() && self.is_full_screen());
        let summary = first.map(|call| visible(&call.heading).into_owned());
        if summary.is_some() {
            self.locate().await;
        }
        let waiting = self.queue.waiting().count();
        self.set_status(summary.map(|summary| Status { summary, waiting })).await;
    }

    /// The pty is not read meanwhile, so the agent's output waits.
    async fn open_overlay(&mut self, asking: &Asking<'_>, done: &CancellationToken) -> Result<()> {
        self.pipes.pause(true);
        let opening = self.screen.open_overlay();
        self.terminal.write(opening.as_bytes()).await.ok();
        let asked = done.run_until_cancelled(self.ask_in_overlay(asking)).await;
        // With no status line to draw again, this writes nothing.
        self.screen.resize(self.terminal.size());
        let closing = self.screen.close_overlay();
        self.terminal.write(closing.as_bytes()).await.ok();
        self.pipes.pause(false);
        if self.screen.needs_redraw() {
            self.pty.ask_to_redraw();
        }
        self.update_status().await;
        asked.unwrap_or(Ok(()))
    }

    /// Starts with the call that the status line names, and goes through the others.
    async fn ask_in_overlay(&mut self, asking: &Asking<'_>) -> Result<()> {
        let mut seen = Vec::new();
        loop {
            let ids = self.queue.waiting().map(|call| call.id.clone());
            let left: Vec<_> = ids.filter(|id| !seen.contains(id)).collect();
            let Some((id, behind)) = left.split_first() else { return Ok(()) };
            match overlay::ask(&self.terminal, asking.control, id, asking.decider(), behind.len()).await? {
                Outcome::Interrupted(key) => {
                    self.typed.extend((key == CTRL_Z).then_some(key));
                    return Ok(());
                }
                Outcome::Voted => self.queue.skip(id),
                Outcome::Answered | Outcome::Closed | Outcome::Skipped => {}
            }
            seen.push(id.clone());
            self.update_queue(asking).await;
            self.queue.mark_announced();
        }
    }
}
