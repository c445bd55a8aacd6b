//! Tollgate's own lines on stderr.

use std::fmt;

use serde_json::json;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use super::colour::{self, Label};
use crate::base::clock::Timestamp;
use crate::base::redact;
use crate::base::text::visible;

/// Only Tollgate's own events are shown: its libraries would log headers, and with them keys.
pub fn start() {
    let lines = tracing_subscriber::fmt::layer()
        .event_format(Line {
            is_json: is_json().unwrap_or(false),
            in_colour: colour::suits(&std::io::stderr()),
        })
        .with_writer(crate::launch::terminal::logs::Writer::default())
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(lines)
        .with(Targets::new().with_target("tollgate", Level::INFO))
        .try_init()
        .ok();
}

pub fn is_json() -> anyhow::Result<bool> {
    match std::env::var("TOLLGATE_LOG_FORMAT").unwrap_or_default().as_str() {
        "" | "text" => Ok(false),
        "json" => Ok(true),
        other => anyhow::bail!("TOLLGATE_LOG_FORMAT must be text or json, not {other:?}"),
    }
}

struct Line {
    is_json: bool,
    in_colour: bool,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N>
    for Line
{
    /// An event may quote an agent, so each is masked and made one line of plain text here, once for all.
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        let message = redact::text(&message);
        if self.is_json {
            let level = event.metadata().level().as_str().to_lowercase();
            let line = json!({"at": Timestamp::now(), "level": level, "message": visible(&message)});
            return writeln!(writer, "{line}");
        }
        let label = match *event.metadata().level() {
            Level::ERROR => Label::Bad("error: "),
            Level::WARN => Label::Doubtful("warning: "),
            _ => Label::Plain(""),
        };
        writeln!(writer, "tollgate: {}", label.before(&message, self.in_colour))
    }
}
