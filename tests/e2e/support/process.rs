//! Child processes whose output a test can watch.

use std::process::Stdio;
use std::time::Duration;

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;

use super::{Journal, PATIENCE, assert_contains, eventually};

/// A running program. It is killed when dropped, and its output is shown if the test has failed.
pub struct Process {
    child: Child,
    pub stdout: Lines,
    pub stderr: Lines,
}

impl Process {
    pub fn spawn(mut command: Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let stdout = Lines::follow(child.stdout.take().unwrap());
        let stderr = Lines::follow(child.stderr.take().unwrap());
        super::secrets::watch_output(command.as_std(), &stderr.lines);
        Self { child, stdout, stderr }
    }

    pub fn id(&self) -> Pid {
        Pid::from_raw(self.child.id().expect("the process has ended").try_into().unwrap()).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.id(), signal).unwrap();
    }

    /// In KiB, by its name in `/proc/PID/status`: `VmRSS` is what it has resident now, and `VmHWM` the most so far.
    #[cfg(target_os = "linux")]
    pub fn memory(&self, name: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(name)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    #[cfg(target_os = "linux")]
    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count()
    }

    pub async fn type_in(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).await.unwrap();
    }

    /// Closes standard input and waits for the program to end.
    pub async fn finish(&mut self) -> Finished {
        // Interpreters that import large libraries are slow to start.
        self.finish_within(4 * PATIENCE).await
    }

    pub async fn finish_within(&mut self, limit: Duration) -> Finished {
        let finished = async {
            let code = self.child.wait().await.unwrap().code();
            Finished { code, stdout: self.stdout.whole().await, stderr: self.stderr.whole().await }
        };
        tokio::time::timeout(limit, finished).await.expect("the process did not end")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.stderr.reader.is_finished() {
            eprintln!("--- still running:\n{}{}", self.stdout.text(), self.stderr.text());
        }
    }
}

/// One output stream of a process.
pub struct Lines {
    lines: Journal<String>,
    awaited: usize,
    reader: JoinHandle<()>,
}

impl Lines {
    fn follow(stream: impl AsyncRead + Unpin + Send + 'static) -> Self {
        let lines = Journal::default();
        let journal = lines.clone();
        let reader = tokio::spawn(async move {
            let (mut stream, mut line) = (BufReader::new(stream), Vec::new());
            while let Ok(1..) = stream.read_until(b'\n', &mut line).await {
                journal.push(String::from_utf8_lossy(&line).into_owned());
                line.clear();
            }
        });
        Self { lines, awaited: 0, reader }
    }

    pub fn text(&self) -> String {
        self.lines.all().concat()
    }

    /// Waits for a line with `marker` after the last line waited for, and returns what follows the marker.
    pub async fn wait_for(&mut self, marker: &str) -> String {
        eventually(marker, async || {
            let ended = self.reader.is_finished();
            for line in self.lines.all().split_off(self.awaited) {
                self.awaited += 1;
                if let Some((_, rest)) = line.split_once(marker) {
                    return Some(rest.trim().to_owned());
                }
            }
            assert!(!ended, "the output ended without {marker:?}:\n{}", self.text());
            None
        })
        .await
    }

    /// As [`Self::wait_for`], of an interpreter that must first import large libraries.
    pub async fn wait_for_start(&mut self, marker: &str) -> String {
        let limit = tokio::time::Instant::now() + 4 * PATIENCE;
        while !self.text().contains(marker)
            && !self.reader.is_finished()
            && tokio::time::Instant::now() < limit
        {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        self.wait_for(marker).await
    }

    async fn whole(&mut self) -> String {
        (&mut self.reader).await.unwrap();
        self.text()
    }
}

#[derive(Debug)]
pub struct Finished {
    /// `None` if a signal killed the process.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn assert_code(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn assert_success(self) -> Self {
        self.assert_code(0)
    }

    /// Asserts an orderly failure, whose message has each of `parts`.
    #[track_caller]
    pub fn assert_failure(self, parts: &[&str]) -> Self {
        const PANIC: i32 = 101;
        assert!(!matches!(self.code, None | Some(0 | PANIC)), "{self:#?}");
        for part in parts {
            assert_contains(&self.stderr, part);
        }
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self:#?}"))
    }
}
