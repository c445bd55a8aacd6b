//! Everything in a request that bears on its cost, in terms common to all wire formats.

use super::json::{Object, Parsed};
use super::usage::Usage;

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
    /// Billed as output but outside the limit.
    pub predicted_tokens: u64,
    /// Media or stored context: the size of the body says nothing about the size of the input.
    pub opaque_input: bool,
    /// The id of a stored response whose conversation comes first, and whose size is not known.
    pub continues: Option<String>,
    /// Images in OpenAI's two block types, and the bytes of the body that their addresses or data take up.
    pub images: u64,
    pub image_bytes: u64,
    /// The provider's count would leave out some of the input.
    pub uncountable: bool,
    pub million_token_context: bool,
    pub uses_tool_prompt: bool,
    /// Tokens that the provider adds for things that the body only names: tool definitions, or an earlier response.
    pub supplied_tokens: u64,
    /// Each is replaced by a tool's definition.
    pub tool_references: u64,
    pub blocks: u32,
    pub largest_tool_bytes: u64,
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

    /// Input that the provider adds to what the body spells out.
    pub fn added_tokens(&self) -> u64 {
        let tool_prompt = if self.uses_tool_prompt { TOOL_PROMPT_TOKENS } else { 0 };
        let expansions = self.tool_references.saturating_mul(self.largest_tool_bytes);
        self.supplied_tokens.saturating_add(tool_prompt).saturating_add(expansions)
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
