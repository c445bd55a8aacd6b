//! What a run's earlier calls were billed for, so that a later turn is bounded by that plus what is new.
//!
//! A call continues an earlier one by naming its stored response, or by repeating its whole conversation with the
//! same settings. Either way the URL and the model must be the same: an agent could have a server of its own
//! report any usage.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use super::call::ModelCall;
use super::demand::{CacheWrite, Extras};
use super::denials::Denials;
use super::json::{Object, Parsed, looks_like};
use super::learned::Learned;
use super::pieces::{self, each_block, each_piece};
use super::price::Quote;
use super::usage::Outcome;
use crate::base::crypto::{Hash, hash};

/// For each run. Past it the oldest call is forgotten, which only widens a bound.
const MAX_CALLS: usize = 256;
const MAX_SYSTEM_BLOCKS: usize = 16;
/// A smaller request is bounded well enough by its bytes.
const MIN_PREFIX_BYTES: usize = 2048;
/// Text makes a token of three to five bytes. A report of fewer tokens than this allows for is not believed, since
/// the provider may have skipped something that a later turn takes in.
const MAX_BYTES_PER_TOKEN: u64 = 8;
/// Fields that the model does not read, and that change nothing about how the rest is read.
#[rustfmt::skip]
const UNREAD_FIELDS: &[&str] = &[
    "type", "stream", "stream_id", "stream_options", "previous_response_id", "previous_interaction_id", "thread",
    "max_tokens", "max_completion_tokens", "max_output_tokens", "temperature", "top_p", "seed", "user",
    "metadata", "client_metadata", "diagnostics", "prompt_cache_key", "cache_control",
];

#[derive(Default)]
pub struct History {
    calls: Mutex<Calls>,
    pub denials: Denials,
    pub learned: Learned,
}

#[derive(Default)]
struct Calls {
    /// The newest first.
    all: VecDeque<Arc<Billed>>,
    /// The newest with a known input for each conversation.
    by_conversation: BTreeMap<Hash, Arc<Billed>>,
}

/// A call that has been answered.
struct Billed {
    outline: Arc<Outline>,
    /// Its input, if the reported usage can be relied on.
    input_tokens: Option<u64>,
    stored: Option<Stored>,
}

struct Stored {
    id: Hash,
    /// The most that the conversation adds to a call that continues it.
    tokens: u64,
    /// The part of that which the next call's usage may leave out.
    unreported_tokens: u64,
    least_tokens: u64,
}

/// What a request is recognised by later.
#[derive(Debug, Default)]
pub(super) struct Outline {
    /// The host, path and model.
    scope: Hash,
    /// The fields other than the conversation and the system prompt.
    settings: Hash,
    system: Vec<Hash>,
    /// All of the above but the system prompt, and every piece. None if the provider stores the start of it.
    conversation: Option<Hash>,
    extras: Extras,
    largest_tool_bytes: u64,
    cache_write: CacheWrite,
    least_tokens: u64,
    unreported_tokens: u64,
    /// Names the stored conversation whose denied calls this request answers.
    answers: Option<Hash>,
}

/// The part of a request that an earlier call's usage accounts for.
#[derive(Clone, Debug, Default)]
pub(super) struct Covered {
    pub tokens: u64,
    pub bytes: u64,
    pub extras: Extras,
    /// How many pieces of the conversation, from its start.
    pub pieces: usize,
    pub has_settings: bool,
}

/// The bytes of a request's fields, by what they are.
#[derive(Default)]
struct Fields {
    unread: u64,
    settings: u64,
    system: Vec<u64>,
}

impl History {
    /// Gives `call` what is known of its conversation: its size, and the outputs for calls that were denied.
    pub fn recall(&self, host: &str, path: &str, call: &mut ModelCall) {
        self.learned.apply(host, call);
        let answers = self.denials.supply(host, call);
        if call.demand.is_stored || call.original.len() >= MIN_PREFIX_BYTES {
            // A request that cannot be outlined keeps the bound that its bytes give.
            self.cover(hash([host, path, call.model()].map(str::as_bytes)), call, answers).ok();
        }
    }

    pub fn remember(&self, quote: &Quote, outcome: &Outcome) {
        let demand = quote.demand();
        // A reply with no usage shows nothing, not even that the model is free.
        if let Some((alias, usage)) = demand.alias.filter(|_| quote.is_unpriced()).zip(outcome.usage.as_ref())
        {
            let served = quote.revealed(usage);
            if served.is_some() || outcome.failure.is_none() {
                self.learned.add_alias(alias, served);
            }
        }
        let (Some(outline), Some(usage)) = (&demand.outline, &outcome.usage) else { return };
        outline.answers.iter().for_each(|conversation| self.denials.forget(conversation));
        if demand.opaque_input || quote.unbounded().is_some() {
            return;
        }
        let (prompt, output) = (usage.tokens.prompt(), usage.tokens.output);
        let is_reliable = !demand.usage_omits_input && prompt > 0 && output > 0;
        let input_tokens = is_reliable.then(|| prompt.max(outline.least_tokens));
        let stored = outcome.id.as_ref().filter(|_| demand.is_stored).map(|id| {
            let input = input_tokens.map(|tokens| tokens.saturating_add(outline.unreported_tokens));
            let dropped_reasoning = if demand.keeps_reasoning { 0 } else { output };
            Stored {
                id: hash([outline.scope.as_slice(), id.as_bytes()]),
                tokens: input.unwrap_or(quote.input_tokens().max(prompt)).saturating_add(output),
                unreported_tokens: outline.unreported_tokens.saturating_add(dropped_reasoning),
                least_tokens: outline.least_tokens,
            }
        });
        self.calls.lock().add(Arc::new(Billed { outline: outline.clone(), input_tokens, stored }));
    }

    fn cover(&self, scope: Hash, call: &mut ModelCall, answers: Option<Hash>) -> Parsed<()> {
        let (format, original) = (call.route.format(), call.original.clone());
        let body = Object::parse(&original)?;
        let (mut outline, fields) =
            read_fields(call, &body, Outline { scope, answers, ..Outline::default() })?;
        let linked_images = call.demand.linked_images.saturating_mul(call.image_tokens().unwrap_or(0));
        let demand = &mut call.demand;

        // The longest earlier conversation that this one starts with.
        let (mut conversation, mut prefix) = (outline.settings, None);
        let (mut pieces, mut reported, mut unreported, mut is_temporary) = (0, 0, 0, false);
        each_piece(format, &body, |piece| {
            if piece.is_message() {
                is_temporary = piece.members.iter().any(|(key, _)| *key == "clear_at");
            }
            // What the provider may have dropped from its count keeps its bytes.
            let is_dropped = is_temporary || (piece.is_reasoning() && !demand.keeps_reasoning);
            *(if is_dropped { &mut unreported } else { &mut reported }) += piece.bytes;
            (conversation, pieces) = (piece.hash(&conversation), pieces + 1);
            if let Some(billed) = self.calls.lock().by_conversation.get(&conversation) {
                prefix =
                    billed.input_tokens.map(|tokens| ((billed.outline.clone(), tokens), pieces, reported));
            }
        })?;
        outline.unreported_tokens = linked_images.saturating_add(unreported);
        outline.conversation = demand.continues.is_none().then_some(conversation);
        let mut text_bytes = (original.len() as u64).saturating_sub(demand.extras.image_bytes);

        if let Some(id) = &demand.continues {
            let id = hash([scope.as_slice(), id.as_bytes()]);
            let is_named =
                |billed: &&Arc<Billed>| billed.stored.as_ref().is_some_and(|stored| stored.id == id);
            let billed = self.calls.lock().all.iter().find(is_named).cloned();
            if let Some(Billed { outline: earlier, stored: Some(stored), .. }) = billed.as_deref() {
                demand.covered = fields.covered_by(earlier, &outline, stored.tokens);
                demand.continues = None;
                demand.largest_tool_bytes = demand.largest_tool_bytes.max(earlier.largest_tool_bytes);
                demand.cache_write = demand.cache_write.max(earlier.cache_write);
                outline.unreported_tokens =
                    outline.unreported_tokens.saturating_add(stored.unreported_tokens);
                outline.least_tokens = stored.least_tokens;
                text_bytes = text_bytes.saturating_sub(demand.covered.bytes);
            }
        } else if let Some(((earlier, tokens), pieces, bytes)) = prefix {
            let covered = fields.covered_by(&earlier, &outline, tokens);
            demand.covered =
                Covered { bytes: covered.bytes + bytes, extras: earlier.extras, pieces, ..covered };
        }
        outline.least_tokens = outline.least_tokens.saturating_add(text_bytes / MAX_BYTES_PER_TOKEN);
        (outline.extras, outline.cache_write) = (demand.extras, demand.cache_write);
        outline.largest_tool_bytes = demand.largest_tool_bytes;
        demand.outline = Some(outline.into());
        Ok(())
    }
}

impl Calls {
    fn add(&mut self, billed: Arc<Billed>) {
        if self.all.len() == MAX_CALLS
            && let Some(oldest) = self.all.pop_back()
            && let Some(conversation) = &oldest.outline.conversation
            && self.by_conversation.get(conversation).is_some_and(|newest| Arc::ptr_eq(newest, &oldest))
        {
            self.by_conversation.remove(conversation);
        }
        let conversation = billed.outline.conversation.filter(|_| billed.input_tokens.is_some());
        self.by_conversation.extend(conversation.map(|conversation| (conversation, billed.clone())));
        self.all.push_front(billed);
    }
}

impl Fields {
    fn covered_by(&self, earlier: &Outline, own: &Outline, tokens: u64) -> Covered {
        let has_settings = earlier.settings == own.settings;
        let mut bytes = self.unread + if has_settings { self.settings } else { 0 };
        // Each earlier block of the system prompt covers one copy of itself.
        let mut unused = earlier.system.clone();
        for (block, block_bytes) in own.system.iter().zip(&self.system) {
            if let Some(index) = unused.iter().position(|earlier| earlier == block) {
                unused.swap_remove(index);
                bytes += block_bytes;
            }
        }
        Covered { tokens, bytes, has_settings, ..Covered::default() }
    }
}

fn read_fields(call: &ModelCall, body: &Object<'_>, mut outline: Outline) -> Parsed<(Outline, Fields)> {
    let (conversation, _) = pieces::fields(call.route.format()).ok_or("the format has no conversation")?;
    let mut fields = Fields::default();
    outline.settings = outline.scope;
    for (key, value) in body.members().filter(|(key, _)| !looks_like(key, conversation)) {
        let bytes = (key.len() + value.get().len()) as u64;
        if UNREAD_FIELDS.contains(&key) {
            fields.unread += bytes;
        } else if key == "system" {
            // Claude Code changes one of these blocks on every call.
            each_block(value, |block| {
                if block.is_text() && outline.system.len() < MAX_SYSTEM_BLOCKS {
                    outline.system.push(block.hash(&outline.scope));
                    fields.system.push(block.bytes);
                } else {
                    outline.settings = block.hash(&outline.settings);
                    fields.settings += block.bytes;
                }
                Ok(())
            })?;
        } else {
            outline.settings = hash([&outline.settings, key.as_bytes(), value.get().as_bytes()]);
            fields.settings += bytes;
        }
    }
    Ok((outline, fields))
}
