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
];
/// Lenient servers act on these whatever the block's type says.
const MEDIA_KEYS: &[&str] =
    &["image_url", "images", "audio", "audio_url", "input_audio", "video_url", "file", "file_id", "uri"];
const IMAGE_KEYS: &[&str] =
    &["type", "image_url", "file_id", "detail", "cache_control", "prompt_cache_breakpoint"];
const NESTING_KEYS: &[&str] = &["content", "output", "tool", "tool_references"];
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
        Some("image_url" | "input_image") if block.members().all(|(key, _)| IMAGE_KEYS.contains(&key)) => {
            return read_image(block, demand);
        }
        Some("reasoning") => demand.opaque_input |= !block.has("encrypted_content")?,
        Some("tool_reference") => demand.tool_references = demand.tool_references.saturating_add(1),
        Some("configuration_update") => demand.uses_tool_prompt = true,
        Some(kind @ "compaction_trigger") => {
            demand.cannot_bound("the item", kind, "adds a pass of the model")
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
                demand.tool_references = demand.tool_references.saturating_add(1);
                demand.opaque_input |= demand.continues.is_some();
            }
            read_tool(tool, demand, depth)
        })?;
    }
    Ok(())
}

fn read_image(block: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
    demand.images = demand.images.saturating_add(1);
    let bytes = block.get("image_url")?.map_or(0, |source| source.get().len() as u64);
    demand.image_bytes = demand.image_bytes.saturating_add(bytes);
    read_cache_mark(block, "cache_control", demand)?;
    read_cache_mark(block, "prompt_cache_breakpoint", demand)
}

fn read_tool(tool: &Object<'_>, demand: &mut Demand, depth: u8) -> Parsed<()> {
    let depth = deeper(depth)?;
    let bytes: usize = tool.members().map(|(key, value)| key.len() + value.get().len()).sum();
    demand.largest_tool_bytes = demand.largest_tool_bytes.max(bytes as u64);
    demand.uses_tool_prompt = true;
    read_cache_mark(tool, "cache_control", demand)?;

    let kind = tool.name("type")?;
    let kind = kind.as_deref().unwrap_or("custom");
    let supplied = match kind.split_once("_20").map_or(kind, |(family, _date)| family) {
        "function" | "custom" => 0,
        "namespace" => return tool.each("tools", |inner| read_tool(inner, demand, depth)),
        "computer_toolset" | "browser_toolset" => SUPPLIED_TOOLSET_TOKENS,
        "shell" if tool.object("environment")?.name("type")?.as_deref() == Some("local") => {
            SUPPLIED_TOOL_TOKENS
        }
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
    demand.supplied_tokens = demand.supplied_tokens.saturating_add(supplied);
    Ok(())
}
