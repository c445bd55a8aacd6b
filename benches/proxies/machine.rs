//! The hardware and versions behind a report.

use std::fs;
use std::process::Command;
use std::thread::available_parallelism;

use anyhow::Result;

use crate::process::output_of;
use crate::proxy::Kind;
use crate::stage::Stage;

pub fn describe(stage: &Stage) -> Result<String> {
    let (cores, processor) = (available_parallelism()?, field("/proc/cpuinfo", "model name")?);
    let memory =
        field("/proc/meminfo", "MemTotal")?.trim_end_matches(" kB").parse::<f64>()? / 1024.0 / 1024.0;
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let disk = first_line(Command::new("findmnt").args(["-no", "FSTYPE", "-T"]).arg(stage.directory()))?;
    let versions = stage.options.chosen(Kind::ALL).into_iter().map(|kind| version(stage, kind));
    Ok(format!(
        "- Hardware: {cores} cores of {processor}, {memory:.0} GiB; Linux {}; state on {disk}.\n\
         - Versions: {}.\n\
         - Medians (min–max) with `--rounds {} --seconds {}`.",
        kernel.trim(),
        versions.collect::<Result<Vec<_>>>()?.join(", "),
        stage.options.rounds,
        stage.options.seconds.as_secs_f64(),
    ))
}

fn version(stage: &Stage, kind: Kind) -> Result<String> {
    let of_python_package = |name: &str| {
        let mut python = stage.tool(name, "bin/python");
        python.args(["-c", &format!("from importlib.metadata import version; print(version('{name}'))")]);
        python
    };
    let line = first_line(&mut match kind {
        Kind::Tollgate => with_flag(Command::new(&stage.tollgate), "--version"),
        Kind::Earlier => {
            with_flag(Command::new(stage.earlier_tollgate.clone().unwrap_or_default()), "--version")
        }
        Kind::Nginx => with_flag(stage.tool("nginx", "usr/sbin/nginx"), "-v"),
        Kind::Squid => with_flag(stage.tool("squid", "usr/sbin/squid"), "-v"),
        Kind::Mitmproxy => of_python_package("mitmproxy"),
        Kind::Litellm => of_python_package("litellm"),
    })?;
    Ok(format!("{} {}", kind.name(), line.rsplit([' ', '/']).next().unwrap_or_default()))
}

fn with_flag(mut command: Command, flag: &str) -> Command {
    command.arg(flag);
    command
}

fn first_line(command: &mut Command) -> Result<String> {
    let output = output_of(command)?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    Ok(text.lines().next().unwrap_or_default().to_owned())
}

fn field(file: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(file)?;
    let value = text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim()));
    Ok(value.unwrap_or("an unknown kind").to_owned())
}
