//! Everything in a request that bears on its cost, in terms common to all wire formats.

use std::sync::Arc;

use serde_json::value::RawValue;

use super::history::{Covered, Outline};
use super::json::{Object, Parsed};
use super::usage::Usage;
use crate::base::crypto::Hash;

/// The instructions that providers add for tools or a reply schema. The most recorded is under 700.
const TOOL_PROMPT_TOKENS: u64 = 1024;
/// How much of a name chosen by the agent is repeated in a message.
const MAX_SHOWN_CHARS: usize = 64;

/// A field of the body that limits the output.
#[derive(Clone, Debug)]
pub struct LimitField {
    pub path: &'static [&'static str],
    pub value: Option<u64>,
}

/// The most expensive way in which the input may be written to the prompt cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CacheWrite {
    Never,
    /// The default, because several providers write to their cache without being asked.
    #[default]
    Short,
    Long,
}

/// A search of the request's own tool definitions, after which the provider samples again.
#[derive(Clone, Copy, Debug)]
pub struct ToolSearch {
    pub passes: u64,
    /// Otherwise the output limit covers all passes together.
    pub limit_is_per_pass: bool,
}

/// What a model that bills by the image goes by.
#[derive(Clone, Copy, Debug)]
pub struct ImageOrder {
    pub count: u64,
    /// None if the model chooses.
    pub pixels: Option<u64>,
    pub is_hd: bool,
}

/// Input that the provider adds to the text of the body.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extras {
    pub uses_tool_prompt: bool,
    /// For things that the body only names, such as a tool that the provider defines.
    pub supplied_tokens: u64,
    /// Each is replaced by a tool's definition.
    pub tool_references: u64,
    /// Images whose data is in the body, and the bytes that the data takes up.
    pub inline_images: u64,
    pub image_bytes: u64,
}

impl Extras {
    /// Apart from images.
    pub fn added_tokens(self, largest_tool_bytes: u64) -> u64 {
        let tool_prompt = if self.uses_tool_prompt { TOOL_PROMPT_TOKENS } else { 0 };
        let expansions = self.tool_references.saturating_mul(largest_tool_bytes);
        self.supplied_tokens.saturating_add(tool_prompt).saturating_add(expansions)
    }

    /// What a request adds to an earlier one that it repeats.
    pub fn beyond(self, earlier: Self) -> Self {
        Self {
            uses_tool_prompt: self.uses_tool_prompt && !earlier.uses_tool_prompt,
            supplied_tokens: self.supplied_tokens.saturating_sub(earlier.supplied_tokens),
            tool_references: self.tool_references.saturating_sub(earlier.tool_references),
            inline_images: self.inline_images.saturating_sub(earlier.inline_images),
            image_bytes: self.image_bytes.saturating_sub(earlier.image_bytes),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Demand {
    /// Empty where the limit cannot be set.
    pub limit_fields: Vec<LimitField>,
    /// A limit field that the server obeys is missing, and must be given the value of the others.
    pub copy_limit: bool,
    pub ask_for_usage: bool,
    pub background: bool,
    /// Produces no output, and may hold many inputs that each fill the context.
    pub embedding: bool,
    pub choices: u64,
    pub thinking_budget: Option<u64>,
    /// The provider rejects a lower output limit.
    pub least_limit: u64,
    /// Billed as output but outside the limit.
    pub predicted_tokens: u64,
    /// Media or stored context: the size of the body says nothing about the size of the input.
    pub opaque_input: bool,
    /// The id of a stored response whose conversation comes first, and whose size is not known.
    pub continues: Option<String>,
    /// The id of a stored conversation, which can change at any time.
    pub conversation: Option<String>,
    /// The provider may store the reply, for a later call to continue.
    pub is_stored: bool,
    /// The model reads the reasoning of all earlier turns, so the reported input includes it.
    pub keeps_reasoning: bool,
    /// The reported input may be less than the whole conversation.
    pub usage_omits_input: bool,
    pub(super) covered: Covered,
    pub(super) outline: Option<Arc<Outline>>,
    pub compacts: bool,
    pub extras: Extras,
    /// Images that are given by an address or a file id.
    pub linked_images: u64,
    /// The provider's count would leave out some of the input.
    pub uncountable: bool,
    pub million_token_context: bool,
    pub blocks: u32,
    pub largest_tool_bytes: u64,
    /// Of the tools that the model is shown only on demand.
    pub deferred_tool_bytes: u64,
    pub max_tool_calls: Option<u64>,
    pub tool_search: Option<ToolSearch>,
    /// The model makes one web search, whose fee the reply does not report.
    pub searches_once: bool,
    pub cache_write: CacheWrite,
    pub tier: Option<String>,
    pub regional: bool,
    pub unbounded: Option<String>,
    /// The whole bound of a call that is not a turn of a conversation.
    pub most_usage: Option<Box<Usage>>,
    pub images: Option<ImageOrder>,
    /// The provider cuts a recording into any number of blocks, and the model's output limit is for each.
    pub is_chunked: bool,
    /// The id of the file that has a batch's requests.
    pub input_file: Option<String>,
    /// Names the host and the model, where the reply may show that name to be a router's alias.
    pub(super) alias: Option<Hash>,
    /// No reply to this run has shown what that name stands for.
    pub(super) is_alias_untried: bool,
}

impl Demand {
    pub fn limit(&self) -> Option<u64> {
        self.limit_fields.iter().filter_map(|field| field.value).max()
    }

    /// Notes the limit at `path`, whose last key is in `holder`. Some servers read 0 as no limit.
    pub fn read_limit(&mut self, holder: &Object<'_>, path: &'static [&'static str]) -> Parsed<()> {
        let value = holder.count(path.last().copied().unwrap_or_default())?.filter(|limit| *limit > 0);
        self.limit_fields.push(LimitField { path, value });
        Ok(())
    }

    pub fn read_tier(&mut self, holder: &Object<'_>, name: &str) -> Parsed<()> {
        if let Some(tier) = holder.name(name)? {
            self.ask_for_tier(&tier);
        }
        Ok(())
    }

    pub fn ask_for_tier(&mut self, tier: &str) {
        let tier = tier_name(tier);
        if matches!(
            tier.as_str(),
            "auto" | "default" | "standard" | "standard_only" | "on_demand" | "unspecified"
        ) {
            return;
        }
        if self.tier.as_ref().is_some_and(|other| *other != tier) {
            self.cannot_bound("the second service tier", &tier, "makes the rate uncertain");
        }
        self.tier = Some(tier);
    }

    /// Marks the cost as unbounded if one of these fields is present: each starts work that no request limit covers.
    pub fn unbounded_by(&mut self, holder: &Object<'_>, names: &[&str]) -> Parsed<()> {
        if let Some(name) = holder.first_of(names)? {
            self.cannot_bound(
                "the field",
                name,
                "lets the provider do work that the output limit does not cover",
            );
        }
        Ok(())
    }

    pub fn opaque_by(&mut self, holder: &Object<'_>, names: &[&str]) -> Parsed<()> {
        self.opaque_input |= holder.first_of(names)?.is_some();
        Ok(())
    }

    pub fn server_tool(&mut self, name: &str) {
        self.cannot_bound(
            "the tool",
            name,
            "runs at the provider, which may call the model any number of times",
        );
    }

    pub fn cannot_bound(&mut self, what: &str, name: &str, why: &str) {
        self.unbounded.get_or_insert_with(|| format!("{what} `{}` {why}", shown(name)));
    }

    /// Notes the id of a stored response that the call continues, if `holder` has one under `name`.
    pub fn read_continuation(&mut self, holder: &Object<'_>, name: &str) -> Parsed<()> {
        self.is_stored = true;
        if holder.has(name)? {
            self.continues = Some(holder.text(name).unwrap_or_default());
        }
        Ok(())
    }

    pub fn add_inline_image(&mut self, data: Option<&RawValue>) {
        self.extras.inline_images += 1;
        self.extras.image_bytes += data.map_or(0, |data| data.get().len() as u64);
    }
}

/// One spelling for `priority`, `SERVICE_TIER_PRIORITY` and `ON_DEMAND_PRIORITY`.
pub fn tier_name(tier: &str) -> String {
    tier.to_ascii_lowercase().trim_start_matches("service_tier_").trim_start_matches("on_demand_").to_owned()
}

/// Short, and safe to print on a terminal.
pub fn shown(name: &str) -> String {
    name.chars().take(MAX_SHOWN_CHARS).flat_map(char::escape_default).collect()
}
