//! Ollama's own `/api/chat` and `/api/generate`. A stream is one JSON object a line, and the last has the counts.

use super::{Progress, number};
use crate::provider::content::{read_blocks, read_tools};
use crate::provider::demand::Demand;
use crate::provider::json::{Object, Parsed};
use crate::provider::usage::Tokens;

pub fn read_request(body: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    demand.read_limit(&body.object("options")?, &["options", "num_predict"])?;
    // A template can repeat text without end. Ollama's Go client always sends an empty one.
    if body.get("template")?.is_some_and(|template| template.get() != "\"\"") {
        demand.unbounded_by(body, &["template"])?;
    }
    demand.opaque_by(body, &["images"])?;
    demand.extras.uses_tool_prompt = body.has("format")?;
    read_tools(body, demand)?;
    read_blocks(body, "messages", demand)
}

/// Also reads the reply of `/api/embed`, which has no `done`.
pub fn read_reply(reply: &Object<'_>, progress: &mut Progress) {
    progress.identify(reply, "id", "model");
    let (input, output) = (reply.tree("prompt_eval_count"), reply.tree("eval_count"));
    let reason = reply.text("done_reason");
    progress.hit_limit |= reason.as_deref() == Some("length");
    // A call with no prompt only loads or unloads the model, and has no counts.
    if input.is_number() || output.is_number() || matches!(reason.as_deref(), Some("load" | "unload")) {
        progress.tokens =
            Some(Tokens { input: number(&input), output: number(&output), ..Tokens::default() });
        progress.is_final = reply.flag("done") == Ok(true);
    }
}
