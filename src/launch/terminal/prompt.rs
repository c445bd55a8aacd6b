//! Questions on a terminal that an agent has just used. Nothing that it left there can hide one, or answer it.

use std::io::{self, IsTerminal};

use rustix::stdio::stdin;

use super::device::Terminal;
use super::layout::{BAR, card_rows};
use super::question::QUIET;
use super::screen::Screen;
use super::typing::{Key, Keys};
use crate::base::text::visible;

const MAX_ANSWER: usize = 16;

/// Dropping it puts the terminal's modes back.
pub struct Prompt {
    terminal: Terminal,
    keys: Keys,
}

impl Prompt {
    pub async fn open() -> io::Result<Self> {
        let mut terminal = Terminal::open(stdin())?;
        terminal.make_raw()?;
        let mut screen = Screen::new(terminal.size());
        screen.has_pipeline = !io::stdout().is_terminal();
        terminal.say(&screen.reset()).await?;
        Ok(Self { terminal, keys: Keys::default() })
    }

    /// The rows that a line from an agent takes. Each starts with a bar, so that none can pass for Tollgate's own.
    pub fn quoted(&self, line: &str) -> Vec<String> {
        card_rows(&format!("{BAR}{}", visible(&line.replace('\t', "    "))), self.terminal.size().0)
    }

    pub async fn show(&self, rows: &[String]) -> io::Result<()> {
        self.terminal.say(&(rows.join("\n") + "\n")).await
    }

    pub async fn say(&self, sentence: &str) -> io::Result<()> {
        self.show(&card_rows(&visible(sentence), self.terminal.size().0)).await
    }

    /// A line that stands alone: typed, after a pause, with no text before or behind it. None after Ctrl-C or the like.
    pub async fn ask(&mut self, question: &str) -> io::Result<Option<String>> {
        loop {
            while let Ok(key) = tokio::time::timeout(QUIET, self.next_key()).await {
                if matches!(key?, Key::Control(_)) {
                    return Ok(None);
                }
            }
            self.terminal.say(&format!("\x1b[1m{}\x1b[0m ", visible(question))).await?;
            let (mut line, mut is_alone) = (String::new(), !self.terminal.is_mid_line());
            loop {
                match self.next_key().await? {
                    Key::Control(_) => return self.terminal.say("\n").await.map(|()| None),
                    Key::Enter => break,
                    Key::Erase if line.pop().is_some() => self.terminal.say("\x08 \x08").await?,
                    Key::Text(c) if c.is_ascii() && line.len() < MAX_ANSWER => {
                        line.push(c);
                        self.terminal.say(&c.to_string()).await?;
                    }
                    Key::Text(_) | Key::Paste => is_alone = false,
                    _ => {}
                }
            }
            self.terminal.say("\n").await?;
            if is_alone && !self.keys.has_text() {
                return Ok(Some(line.trim().to_ascii_lowercase()));
            }
        }
    }

    async fn next_key(&mut self) -> io::Result<Key> {
        loop {
            match self.keys.pop() {
                Some(key) => return Ok(key),
                None => self.keys.feed(&self.terminal.read().await?),
            }
        }
    }
}
