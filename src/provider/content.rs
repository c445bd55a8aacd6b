//! Walks the messages and tools of the formats whose blocks have a `type`.
//!
//! Both walks list what is known to be cheap, so that a kind of block or tool that a provider adds
//! later raises the bound instead of slipping under it.

use super::demand::{CacheWrite, Demand, ToolSearch};
use super::json::{Object, Parsed, looks_like};

/// Real content nests five deep. Each level reads its bytes again, so this also bounds the time.
const MAX_DEPTH: u8 = 8;
/// More blocks than fit in any context window. The limit stops millions of empty blocks from wasting CPU.
const MAX_BLOCKS: u32 = 400_000;
/// Tokens allowed for one provider-defined tool. The largest in the recordings is 1,349, with the tool prompt.
const SUPPLIED_TOOL_TOKENS: u64 = 2048;
const SUPPLIED_TOOLSET_TOKENS: u64 = 16_384;
/// Anthropic ends its sampling loop with `pause_turn` after this many passes.
const ANTHROPIC_LOOP_PASSES: u64 = 10;

/// Blocks that are billed for no more than the text that they hold.
#[rustfmt::skip]
const TEXT_BLOCKS: &[&str] = &[
    "message", "text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal",
    "thinking", "redacted_thinking", "thought", "user_input", "model_output",
    "tool_use", "tool_result", "server_tool_use", "tool_addition", "tool_removal", "tool_definition",
    "function_call", "function_call_output", "function_result", "custom_tool_call", "custom_tool_call_output",
    "local_shell_call", "local_shell_call_output", "apply_patch_call", "apply_patch_call_output",
    "additional_tools", "tool_search_call", "tool_search_output",
    "tool_search_tool_result", "tool_search_tool_search_result",
    "shell_call", "computer_call", "computer_call_output", "program", "program_output", "agent_message",
    "clock_call", "clock_call_output", "current_time_reminder", "reasoning_deadline", "encrypted_content",
    "search_result", "browser_state", "mcp_tool_use", "mcp_tool_result",
];
/// Lenient servers act on these whatever the block's type says.
const MEDIA_KEYS: &[&str] =
    &["image_url", "images", "audio", "audio_url", "input_audio", "video_url", "file", "file_id", "uri"];
#[rustfmt::skip]
const IMAGE_KEYS: &[&str] = &[
    "type", "image_url", "file_id", "detail", "source", "transformations", "data", "mime_type", "resolution",
    "cache_control", "prompt_cache_breakpoint",
];
/// Under any other type, a server may read the data as a document or a video.
const IMAGE_TYPES: &[&str] = &["image/png", "image/jpeg", "image/webp", "image/gif"];
/// OpenAI rejects a `compaction_trigger` with a lower output limit.
const LEAST_COMPACTION_LIMIT: u64 = 20_000;
/// Allowed for the provider's own instructions to summarise.
pub(super) const COMPACTION_PROMPT_TOKENS: u64 = 4096;
const NESTING_KEYS: &[&str] = &["content", "output", "tool", "tool_references", "tool_changes"];
/// Run by the client, defined by the provider. A date may follow the name.
const SUPPLIED_TOOLS: &[&str] = &[
    "bash",
    "text_editor",
    "memory",
    "computer",
    "computer_use",
    "computer_use_preview",
    "local_shell",
    "apply_patch",
    "wait",
];

pub fn read_blocks(holder: &Object<'_>, name: &str, demand: &mut Demand) -> Parsed<()> {
    holder.each(name, |block| read_block(block, demand, 0))
}

pub fn read_tools(holder: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    holder.each("tools", |tool| read_tool(tool, demand, 0))
}

/// Reads a `cache_control` or the like: an object with an optional `ttl`.
pub fn read_cache_mark(holder: &Object<'_>, name: &str, demand: &mut Demand) -> Parsed<()> {
    if holder.has(name)? {
        let write = match holder.object(name)?.name("ttl")?.as_deref() {
            None | Some("5m" | "30m") => CacheWrite::Short,
            Some(_) => CacheWrite::Long,
        };
        demand.cache_write = demand.cache_write.max(write);
    }
    Ok(())
}

/// A block's `tools`, if it is a change such as `{"add": [..], "remove": [..]}` and not a list of tools.
/// That is the form in a `configuration_update` item of Responses.
pub fn tool_update<'a>(block: &Object<'a>) -> Parsed<Option<Object<'a>>> {
    if !block.get("tools")?.is_some_and(|tools| tools.get().starts_with('{')) {
        return Ok(None);
    }
    let tools = block.object("tools")?;
    if !tools.members().any(|(key, _)| ["add", "replace", "remove"].iter().any(|verb| looks_like(key, verb)))
    {
        return Ok(None);
    }
    if !tools.members().all(|(_, list)| list.get().starts_with('[')) {
        return Err("a change of `tools` may hold only lists of tools".into());
    }
    Ok(Some(tools))
}

/// The keys of the tool lists that a [`tool_update`] enables. Unknown keys are included, to be safe.
pub fn added_lists<'a>(update: &'a Object<'_>) -> Vec<&'a str> {
    update.members().map(|(key, _)| key).filter(|key| *key != "remove").collect()
}

/// Whether the client runs a `shell` tool, and not a container at the provider.
pub fn runs_locally(shell: &Object<'_>) -> Parsed<bool> {
    Ok(!shell.has("environment")? || shell.object("environment")?.name("type")?.as_deref() == Some("local"))
}

pub fn deeper(depth: u8) -> Parsed<u8> {
    if depth < MAX_DEPTH {
        Ok(depth + 1)
    } else {
        Err(format!("content is nested more than {MAX_DEPTH} deep"))
    }
}

fn read_block(block: &Object<'_>, demand: &mut Demand, depth: u8) -> Parsed<()> {
    let depth = deeper(depth)?;
    demand.blocks = demand.blocks.saturating_add(1);
    if demand.blocks > MAX_BLOCKS {
        return Err(format!("the request has more than {MAX_BLOCKS} messages and blocks"));
    }
    match block.name("type")?.as_deref() {
        // With neither a type nor a role, it refers to a stored item.
        None => demand.opaque_input |= !block.has("role")?,
        // Any key but an image's own might be other media to a lenient server.
        Some(kind @ ("image" | "image_url" | "input_image" | "computer_screenshot"))
            if block.members().all(|(key, _)| IMAGE_KEYS.contains(&key)) =>
        {
            return read_image(kind, block, demand);
        }
        // Without their content, these too refer to a stored item.
        Some("reasoning") => demand.opaque_input |= !block.has("encrypted_content")?,
        Some("compaction" | "context_compaction") => {
            demand.opaque_input |= block.first_of(&["encrypted_content", "content"])?.is_none();
        }
        Some("document") => {
            let source = block.object("source").unwrap_or_default();
            demand.opaque_input |=
                source.text("type").as_deref() != Some("text") || block.has("citations")?;
        }
        // Its results have no type.
        Some("shell_call_output") => {
            demand.opaque_by(block, MEDIA_KEYS)?;
            return block.each("output", |result| {
                let is_text = |(key, _)| ["stdout", "stderr", "outcome", "created_by"].contains(&key);
                demand.opaque_input |= !result.members().all(is_text);
                Ok(())
            });
        }
        Some("tool_reference") => {
            demand.extras.tool_references = demand.extras.tool_references.saturating_add(1)
        }
        Some("configuration_update") => demand.extras.uses_tool_prompt = true,
        Some("compaction_trigger") => {
            demand.least_limit = LEAST_COMPACTION_LIMIT;
            note_compaction(demand);
        }
        Some(kind) => demand.opaque_input |= !TEXT_BLOCKS.contains(&kind),
    }
    demand.opaque_by(block, MEDIA_KEYS)?;
    read_cache_mark(block, "cache_control", demand)?;
    read_cache_mark(block, "prompt_cache_breakpoint", demand)?;
    match tool_update(block)? {
        Some(update) => read_tool_update(&update, demand, depth)?,
        None => block.each("tools", |tool| read_tool(tool, demand, depth))?,
    }
    block.each("definition", |tool| read_tool(tool, demand, depth))?;
    // A function's result is either blocks or JSON of the tool's own, which need not parse as blocks.
    // A lone object may be read as that JSON, and then an image's data would count as text.
    let lone_kind = block.object("result").ok().and_then(|result| result.text("type"));
    demand.opaque_input |= lone_kind.is_some_and(|kind| kind.contains("image"));
    if block.each("result", |inner| read_block(inner, demand, depth)).is_err() {
        demand.opaque_input = true;
    }
    NESTING_KEYS.iter().try_for_each(|key| block.each(key, |inner| read_block(inner, demand, depth)))
}

fn read_tool_update(update: &Object<'_>, demand: &mut Demand, depth: u8) -> Parsed<()> {
    for key in added_lists(update) {
        update.each(key, |tool| {
            // A bare name brings back a definition, from this request or from the one that it continues.
            if tool.members().all(|(key, _)| ["type", "name", "namespace"].contains(&key)) {
                demand.extras.tool_references = demand.extras.tool_references.saturating_add(1);
            }
            read_tool(tool, demand, depth)
        })?;
    }
    Ok(())
}

/// The call writes a summary in place of a reply, in one pass of the model.
pub fn note_compaction(demand: &mut Demand) {
    demand.extras.supplied_tokens = demand.extras.supplied_tokens.saturating_add(COMPACTION_PROMPT_TOKENS);
    (demand.compacts, demand.usage_omits_input) = (true, true);
}

pub fn is_image_type(media_type: Option<&str>) -> bool {
    media_type.is_some_and(|media_type| IMAGE_TYPES.contains(&media_type))
}

fn read_image(kind: &str, block: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    let sources = ["image_url", "file_id", "source", "data"].map(|key| block.has(key).unwrap_or(true));
    demand.opaque_input |= sources.iter().filter(|is_given| **is_given).count() > 1;
    let data = if kind != "image" {
        let url = match block.get("image_url")? {
            Some(url) if url.get().starts_with('{') => Object::of(url)?.get("url")?,
            url => url,
        };
        url.filter(|url| {
            let data = url.get().strip_prefix("\"data:").and_then(|data| data.split_once(";base64,"));
            is_image_type(data.map(|(media_type, _)| media_type))
        })
    } else if block.has("source")? {
        let source = block.object("source").unwrap_or_default();
        let is_inline = source.text("type").as_deref() == Some("base64");
        source.get("data")?.filter(|_| is_inline && is_image_type(source.text("media_type").as_deref()))
    } else {
        block.get("data")?.filter(|_| is_image_type(block.text("mime_type").as_deref()))
    };
    match data {
        Some(_) => demand.add_inline_image(data),
        None => demand.linked_images += 1,
    }
    read_cache_mark(block, "cache_control", demand)?;
    read_cache_mark(block, "prompt_cache_breakpoint", demand)
}

fn read_tool(tool: &Object<'_>, demand: &mut Demand, depth: u8) -> Parsed<()> {
    let depth = deeper(depth)?;
    let bytes: usize = tool.members().map(|(key, value)| key.len() + value.get().len()).sum();
    demand.largest_tool_bytes = demand.largest_tool_bytes.max(bytes as u64);
    demand.deferred_tool_bytes += if tool.has("defer_loading")? { bytes as u64 } else { 0 };
    demand.extras.uses_tool_prompt = true;
    read_cache_mark(tool, "cache_control", demand)?;

    let kind = tool.name("type")?;
    let kind = kind.as_deref().unwrap_or("custom");
    let supplied = match kind.split_once("_20").map_or(kind, |(family, _date)| family) {
        "function" | "custom" => 0,
        "namespace" => return tool.each("tools", |inner| read_tool(inner, demand, depth)),
        "computer_toolset" | "browser_toolset" => SUPPLIED_TOOLSET_TOKENS,
        "shell" if runs_locally(tool)? => SUPPLIED_TOOL_TOKENS,
        "tool_search" if tool.name("execution")?.as_deref() == Some("client") => 0,
        "tool_search" if let Some(calls) = demand.max_tool_calls => {
            demand.tool_search =
                Some(ToolSearch { passes: calls.saturating_add(1), limit_is_per_pass: false });
            0
        }
        "tool_search_tool_bm25" | "tool_search_tool_regex" => {
            demand.tool_search = Some(ToolSearch { passes: ANTHROPIC_LOOP_PASSES, limit_is_per_pass: true });
            0
        }
        family if SUPPLIED_TOOLS.contains(&family) => SUPPLIED_TOOL_TOKENS,
        _ => {
            demand.server_tool(kind);
            0
        }
    };
    demand.extras.supplied_tokens = demand.extras.supplied_tokens.saturating_add(supplied);
    Ok(())
}
