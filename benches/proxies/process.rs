//! Starting servers, and reading from /proc what they and their descendants use.

use std::collections::HashMap;
use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tokio::net::TcpStream;

/// LiteLLM's first start compiles thousands of modules.
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// The unit of times in `/proc/PID/stat`.
const TICK: Duration = Duration::from_millis(10);

/// Killed with its descendants when dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
}

/// User and system time so far.
pub struct Cpu {
    /// To the nanosecond, but only of threads that are alive.
    threads: HashMap<PathBuf, Duration>,
    /// With ended threads and children too, but in ticks.
    total: Duration,
    /// The most by which `total` is rounded down.
    rounding: Duration,
}

impl Process {
    pub async fn serving(
        name: &str,
        mut command: Command,
        directory: &Path,
        address: SocketAddr,
    ) -> Result<Self> {
        let log = directory.join("output.log");
        let output = File::create(&log)?;
        command.current_dir(directory).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        let child = command.spawn().with_context(|| format!("cannot start {:?}", command.get_program()))?;
        let mut process = Self { child, log };

        let deadline = Instant::now() + START_TIMEOUT;
        while TcpStream::connect(address).await.is_err() {
            let starting = process.child.try_wait()?.is_none() && Instant::now() < deadline;
            ensure!(starting, "{name} did not start:\n{}", process.last_output());
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let pids: Vec<_> = process.tree().iter().map(u32::to_string).collect();
        eprintln!("  {name}: pid {}", pids.join(","));
        Ok(process)
    }

    pub fn last_output(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(20)..].join("\n")
    }

    pub fn cpu(&self) -> Result<Cpu> {
        let mut cpu = Cpu { threads: HashMap::new(), total: Duration::ZERO, rounding: Duration::ZERO };
        for pid in self.tree() {
            for thread in threads(pid) {
                let Ok(schedstat) = fs::read_to_string(thread.join("schedstat")) else { continue };
                let on_cpu = schedstat.split(' ').next().unwrap_or_default().parse()?;
                cpu.threads.insert(thread, Duration::from_nanos(on_cpu));
            }
            let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
            let (_, fields) = stat.rsplit_once(") ").context("unknown format of /proc/PID/stat")?;
            // utime, stime, cutime and cstime.
            for ticks in fields.split(' ').skip(11).take(4) {
                cpu.total += TICK * ticks.parse()?;
                cpu.rounding += TICK;
            }
        }
        Ok(cpu)
    }

    /// Resident bytes now.
    pub fn memory(&self) -> Result<f64> {
        self.sum_of("smaps_rollup", "Rss:")
    }

    /// The most resident bytes since the start or [`Self::forget_peak`].
    pub fn peak_memory(&self) -> Result<f64> {
        self.sum_of("status", "VmHWM:")
    }

    pub fn forget_peak(&self) -> Result<()> {
        Ok(self.tree().iter().try_for_each(|pid| fs::write(format!("/proc/{pid}/clear_refs"), "5"))?)
    }

    fn sum_of(&self, file: &str, label: &str) -> Result<f64> {
        let bytes_of = |pid| {
            let text = fs::read_to_string(format!("/proc/{pid}/{file}"))?;
            let kib = text.lines().find_map(|line| line.strip_prefix(label)?.trim().strip_suffix(" kB"));
            Ok(kib.with_context(|| format!("process {pid} has ended"))?.parse::<f64>()? * 1024.0)
        };
        self.tree().into_iter().map(bytes_of).sum()
    }

    /// Parents before their children.
    fn tree(&self) -> Vec<u32> {
        let mut pids = vec![self.child.id()];
        let mut next = 0;
        while let Some(&pid) = pids.get(next) {
            for thread in threads(pid) {
                let children = fs::read_to_string(thread.join("children")).unwrap_or_default();
                pids.extend(children.split_whitespace().flat_map(str::parse::<u32>));
            }
            next += 1;
        }
        pids
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Once it has been waited for, its number may be somebody else's.
        if let Ok(None) = self.child.try_wait() {
            for pid in self.tree().into_iter().filter_map(|pid| Pid::from_raw(pid.cast_signed())) {
                let _ = kill_process(pid, Signal::KILL);
            }
            let _ = self.child.wait();
        }
    }
}

impl Cpu {
    pub fn since(&self, before: &Self) -> Duration {
        let earlier = |thread| before.threads.get(thread).copied().unwrap_or_default();
        let exact: Duration =
            self.threads.iter().map(|(thread, now)| now.saturating_sub(earlier(thread))).sum();
        // The second is the larger only if a thread did work and ended.
        exact.max(self.total.saturating_sub(before.total + before.rounding))
    }
}

fn threads(pid: u32) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

/// Runs a command that must succeed, and gives what it printed.
pub fn output_of(command: &mut Command) -> Result<std::process::Output> {
    let output = command.output().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    let (program, errors) = (command.get_program(), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "{program:?} failed with {}: {errors}", output.status);
    Ok(output)
}
