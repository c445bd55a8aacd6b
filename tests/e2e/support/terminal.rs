//! A person's terminal: a real pty with a shell on it, and an emulator to read the screen from.

use std::io::Write;
use std::os::fd::AsFd;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Journal, Tollgate, until};

pub const HOTKEY: &str = "\x1d";
const SCROLLBACK: usize = 1000;

/// Types the answers to queries for the cursor and the kind of terminal.
struct Reports(std::fs::File);

impl vt100::Callbacks for Reports {
    fn unhandled_csi(
        &mut self,
        screen: &mut vt100::Screen,
        prefix: Option<u8>,
        _: Option<u8>,
        params: &[&[u16]],
        action: char,
    ) {
        let (row, column) = screen.cursor_position();
        let report = match (prefix, params, action) {
            (None, [[6]], 'n') => format!("\x1b[{};{}R", row + 1, column + 1),
            (None, _, 'c') => "\x1b[?62c".into(),
            _ => return,
        };
        self.0.write_all(report.as_bytes()).ok();
    }
}

pub struct Terminal {
    keyboard: pty_process::OwnedWritePty,
    shown: Arc<Mutex<(vt100::Parser<Reports>, Vec<u8>)>>,
    _shell: tokio::process::Child,
}

impl Tollgate {
    /// A shell with job control runs `script`. There `tollgate` is the binary, and `agent` runs the
    /// second script under it, with `request METHOD URL [BODY]` at hand.
    pub fn on_terminal(&self, script: &str, agent: &str) -> Terminal {
        self.on_terminal_of((100, 120), script, agent)
    }

    pub fn on_terminal_of(&self, (rows, columns): (u16, u16), script: &str, agent: &str) -> Terminal {
        let agent = format!("{}\n{agent}", include_str!("../../clients/request.bash"));
        std::fs::write(self.path("work/agent.sh"), agent).unwrap();
        let script = format!(
            "set -m; shopt -s expand_aliases\nalias tollgate={:?} agent='tollgate run -- bash agent.sh'\n{script}\nread",
            self.binary
        );
        let (pty, its_end) = pty_process::open().unwrap();
        pty.resize(pty_process::Size::new(rows, columns)).unwrap();
        let model = self.command(&[""]);
        let shell = pty_process::Command::new("bash")
            .args(["-c", &script])
            .env_clear()
            .envs(model.as_std().get_envs().filter_map(|(name, value)| Some((name, value?))))
            .current_dir(self.path("work"))
            .kill_on_drop(true)
            .spawn(its_end)
            .unwrap();
        let reports = Reports(pty.as_fd().try_clone_to_owned().unwrap().into());
        let (mut output, keyboard) = pty.into_split();
        let (rows, columns) = (rows.try_into().unwrap(), columns.try_into().unwrap());
        let emulator = vt100::Parser::new_with_callbacks(rows, columns, SCROLLBACK, reports);
        let shown = Arc::new(Mutex::new((emulator, Vec::new())));
        let (screen, printed) = (shown.clone(), Journal::default());
        super::secrets::watch_output(model.as_std(), &printed);
        tokio::spawn(async move {
            let mut chunk = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut chunk).await {
                let (emulator, bytes) = &mut *screen.lock();
                emulator.process(&chunk[..length]);
                bytes.extend(&chunk[..length]);
                printed.push(String::from_utf8_lossy(&chunk[..length]).into_owned());
            }
        });
        Terminal { keyboard, shown, _shell: shell }
    }
}

impl Terminal {
    pub async fn type_in(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).await.unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        self.shown.lock().0.set_size(rows.try_into().unwrap(), columns.try_into().unwrap());
        self.keyboard.resize(pty_process::Size::new(rows, columns)).unwrap();
    }

    pub fn screen(&self) -> vt100::Screen {
        self.shown.lock().0.screen().clone()
    }

    pub fn text(&self) -> String {
        self.screen().contents()
    }

    /// The rows of the scrollback and of the screen.
    pub fn history(&self) -> Vec<String> {
        let mut screen = self.screen();
        let mut rows = Vec::new();
        for back in (1..=screen.scrollback_len()).rev() {
            screen.set_scrollback(back);
            rows.extend(screen.rows(0, u16::MAX).next());
        }
        screen.set_scrollback(0);
        rows.into_iter().chain(screen.rows(0, u16::MAX)).collect()
    }

    /// All that was written to it, escapes included.
    pub fn bytes(&self) -> String {
        String::from_utf8_lossy(&self.shown.lock().1).into_owned()
    }

    pub async fn shows(&self, part: &str) {
        until(part, || self.text().contains(part)).await;
    }

    /// Waits until the last line asks `prompt`, and answers it.
    pub async fn answer(&mut self, prompt: &str, answer: &str) {
        until(prompt, || self.text().trim_end().ends_with(prompt)).await;
        let before = self.bytes().len();
        self.type_in(&format!("{answer}\r")).await;
        until("the echo", || self.bytes().len() > before).await;
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the screen:\n{}", self.text());
        }
    }
}
