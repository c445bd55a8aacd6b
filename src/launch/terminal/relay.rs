//! Standing between the person's terminal and the agent's pty, and stepping in when a call is held.

use std::collections::HashSet;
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

use super::device::{CTRL_C, CTRL_D, CTRL_Z, Pty, Terminal};
use super::pipe::Pipes;
use super::question::{self, Outcome};
use super::screen::TerminalModes;
use crate::admin::console::links::Links;
use crate::approval::{Decider, decide};
use crate::base::process::standard_terminal;
use crate::control::Control;
use crate::launch::process::Stops;
use crate::store::Store;

const LOOK_EVERY: Duration = Duration::from_millis(150);
/// A question waits for a pause this long in the typing. Until then keys still go to the agent.
const PAUSE_IN_TYPING: Duration = Duration::from_millis(250);
/// How long the agent gets to act on Ctrl-C or Ctrl-Z before the next question.
const TIME_TO_STOP: Duration = Duration::from_secs(2);
/// Keys that the agent has not read yet. Beyond this they wait in the terminal.
const MAX_TYPED: usize = 1 << 20;

/// Whose questions are asked, and who answers.
pub struct Asking<'a> {
    pub store: &'a Store,
    pub run: &'a str,
    pub owner: &'a str,
    pub links: &'a Links,
}

pub struct Relay {
    terminal: Terminal,
    pty: Pty,
    pipes: Pipes,
    screen: TerminalModes,
    typed: Vec<u8>,
    is_hung_up: bool,
    ask_from: Instant,
    /// Approvals that the person passed over, and those that only got a bell.
    skipped: HashSet<String>,
    announced: HashSet<String>,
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
            terminal,
            pipes: Pipes::default(),
            screen: TerminalModes::default(),
            typed: Vec::new(),
            is_hung_up: false,
            ask_from: Instant::now(),
            skipped: HashSet::new(),
            announced: HashSet::new(),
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
        let mut is_open = true;
        self.take_keyboard();
        loop {
            let has_keyboard = self.terminal.is_raw() && !self.is_hung_up;
            let may_log = !self.screen.is_alternate() && !self.screen.is_mid_sequence();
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
                Some(line) = logs.recv(), if may_log => self.say(&line).await,
                _ = resized.recv() => self.pty.fit(&self.terminal),
                () = stops.stopped() => {
                    // A full-screen program below the command may still be putting the screen back.
                    tokio::time::sleep(LOOK_EVERY).await;
                    self.show(&self.pty.unread()).await;
                    self.terminal.suspend();
                    self.take_keyboard();
                    self.ask_from = Instant::now();
                    stops.resume();
                }
                _ = ticks.tick() => {
                    self.take_keyboard();
                    if let Some(asking) = &asking && let Err(error) = self.attend_all(asking, done).await {
                        tracing::warn!("cannot ask on this terminal: {error:#}");
                    }
                }
            }
        }
        self.finish(&mut logs).await;
        Ok(())
    }

    async fn finish(mut self, logs: &mut mpsc::Receiver<String>) {
        self.show(&self.pty.unread()).await;
        if self.screen.is_alternate() {
            // It was ended before it could tidy up: leave its screen, mouse reports and hidden cursor.
            self.say("\x18\x1b[?1049l\x1b[?1000;1002;1003;1006;2004l\x1b[?25h\x1b[0m").await;
        }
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

    fn take(&mut self, keys: io::Result<Vec<u8>>) {
        self.is_hung_up = keys.map(|keys| self.typed.extend(keys)).is_err();
    }

    /// A terminal that has gone away is no failure here: the agent gets its SIGHUP.
    async fn show(&mut self, output: &[u8]) {
        self.screen.follow(output);
        self.terminal.write(output).await.ok();
    }

    async fn say(&self, text: &str) {
        self.terminal.say(text).await.ok();
    }

    fn can_ask(&self) -> bool {
        self.terminal.is_raw() && !self.is_hung_up && !self.screen.is_alternate() && !self.pty.is_raw()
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

    /// Asks about the oldest held call, or rings for it if the screen is the agent's. True if it was answered.
    async fn attend(
        &mut self,
        asking: &Asking<'_>,
        done: &CancellationToken,
        follows_answer: bool,
    ) -> Result<bool> {
        if Instant::now() < self.ask_from {
            return Ok(false);
        }
        // A failing store is reported where it fails.
        let Ok(mut pending) = pending_under(asking).await else { return Ok(false) };
        let announced = self.announced.len();
        self.announced.retain(|id| pending.contains(id));
        if self.announced.len() < announced {
            self.pty.ask_to_redraw();
        }
        self.skipped.retain(|id| pending.contains(id));
        pending.retain(|id| !self.skipped.contains(id));
        let Some(id) = pending.first() else { return Ok(false) };
        if !self.can_ask() {
            let new = pending.iter().find(|id| !self.announced.contains(*id));
            if let Some(id) = new.filter(|_| !self.screen.is_mid_sequence()) {
                let link = asking.links.sign_in(asking.owner, Some(id)).await;
                self.ring(&link.unwrap_or_else(|_| asking.links.approval(id))).await;
                self.announced.extend(pending);
            }
            return Ok(false);
        }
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
                self.skipped.insert(id.clone());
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
        let reset = self.screen.reset(self.terminal.is_shared);
        self.terminal.say(&reset).await?;
        let decider = Decider { by: asking.owner.to_owned(), via: "terminal".into() };
        question::ask(&self.terminal, &Control::Local(asking.store.clone()), id, decider).await.map(Some)
    }

    /// Writes over the top line and puts the cursor back, so that the program's own drawing stays in place.
    async fn ring(&self, link: &str) {
        let notice = format!("tollgate: a call needs approval: {link}");
        if self.terminal.is_raw() {
            self.say(&format!("\x07\x1b7\x1b[H\x1b[0;7m{notice}\x1b[0m\x1b[K\x1b8")).await;
        } else {
            self.say(&format!("\x07{notice}\n")).await;
        }
    }
}

/// The ids of what waits in this run and its descendants, the oldest first.
async fn pending_under(asking: &Asking<'_>) -> crate::store::Result<Vec<String>> {
    let run = asking.run.to_owned();
    asking.store.read(move |tx| decide::pending_in_family(tx, &run)).await
}
