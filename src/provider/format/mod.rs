//! The wire formats. Each file reads one format's requests into a [`Demand`] and its replies into [`Progress`].

mod chat;
mod converse;
mod generate_content;
mod interactions;
pub(super) mod invoke;
mod messages;
mod ollama;
mod responses;
mod task;

use serde_json::Value;

pub(super) use self::task::form_as_json;
pub use self::task::{BatchFile, Task};
use super::demand::{Demand, tier_name};
use super::endpoint::Route;
use super::failure::StreamWatch;
use super::json::{Object, Parsed};
use super::usage::{Outcome, Pass, Tokens, Usage};
use crate::base::json::items;
use crate::config::meter::Api;

/// Stands for the model of a call that names none.
const UNNAMED_MODEL: &str = "unnamed";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Chat,
    /// OpenAI's legacy text completions.
    Completions,
    Responses,
    Embeddings,
    /// Anthropic's, also on Vertex and through Bedrock's Invoke.
    Messages,
    GenerateContent,
    /// Gemini's `embedContent` and `batchEmbedContents`.
    EmbedContent,
    Interactions,
    Converse,
    /// Bedrock's Invoke with the body of any vendor but Anthropic.
    Invoke,
    /// Ollama's own `/api/chat` and `/api/generate`.
    Ollama,
    Task(Task),
}

impl Format {
    /// Whether its model can call tools.
    pub fn is_conversation(self) -> bool {
        !matches!(self, Self::Embeddings | Self::EmbedContent | Self::Task(_))
    }

    pub(super) fn takes_either_case(self) -> bool {
        matches!(
            self,
            Self::GenerateContent | Self::EmbedContent | Self::Interactions | Self::Task(Task::TextEmbedding)
        )
    }

    pub(super) fn model(self, route: &Route, body: &Object<'_>) -> Parsed<String> {
        let field = if self == Self::Interactions && body.has("agent")? { "agent" } else { "model" };
        let (model, is_optional) = match self {
            Self::Task(task) => (task.model(body)?, true),
            // A server with one model needs no name.
            _ => (body.name(field)?.map(String::from), route.provider().is_none()),
        };
        let model = model.filter(|model| !model.is_empty()).or(is_optional.then(|| UNNAMED_MODEL.to_owned()));
        model.ok_or_else(|| "the request names no `model`".to_owned())
    }

    pub(super) fn read_request(
        self,
        route: &Route,
        model: &str,
        body: &Object<'_>,
        demand: &mut Demand,
    ) -> Parsed<()> {
        if route.provider() == Some("openrouter") {
            demand.unbounded_by(body, &["models", "plugins", "preset", "web_search_options"])?;
        }
        match self {
            Self::Chat if route.service.api == Api::Azure => {
                chat::read_request(route.dialect().on_azure(model), model, body, demand)
            }
            Self::Chat => chat::read_request(route.dialect(), model, body, demand),
            Self::Completions => chat::read_completion_request(route.dialect(), model, body, demand),
            Self::EmbedContent => generate_content::read_embedding_request(body, demand),
            Self::Responses => responses::read_request(body, demand),
            Self::Embeddings => chat::read_embedding_request(body, demand),
            Self::Messages => messages::read_request(body, demand),
            Self::GenerateContent if route.model.is_none() => {
                generate_content::read_wrapped_request(body, demand)
            }
            Self::GenerateContent => generate_content::read_request(body, demand),
            Self::Interactions => interactions::read_request(body, demand),
            Self::Converse => converse::read_request(model, body, demand),
            Self::Invoke => invoke::read_request(model, body, demand),
            Self::Ollama => ollama::read_request(body, demand),
            Self::Task(task) => task.read_request(model, body, demand),
        }
    }

    pub(super) fn count_body(self, route: &Route, body: &Object<'_>) -> Parsed<Option<String>> {
        match self {
            Self::Responses => Ok(Some(responses::count_body(body))),
            Self::Messages => messages::count_body(route, body).map(Some),
            Self::GenerateContent => generate_content::count_body(route, body),
            Self::Converse => Ok(Some(converse::count_body(body))),
            Self::Chat
            | Self::Completions
            | Self::Embeddings
            | Self::EmbedContent
            | Self::Interactions
            | Self::Invoke
            | Self::Ollama
            | Self::Task(_) => Ok(None),
        }
    }

    pub(super) fn count_field(self) -> &'static str {
        match self {
            Self::GenerateContent => "totalTokens",
            Self::Converse => "inputTokens",
            _ => "input_tokens",
        }
    }

    /// Reads a whole reply or one event of a stream.
    pub(super) fn read_reply(self, reply: &Object<'_>, progress: &mut Progress) {
        match self {
            Self::Ollama => ollama::read_reply(reply, progress),
            Self::Embeddings if reply.has("prompt_eval_count") == Ok(true) => {
                ollama::read_reply(reply, progress)
            }
            Self::Chat | Self::Completions | Self::Embeddings => chat::read_reply(reply, progress),
            Self::EmbedContent => generate_content::read_embedding_reply(reply, progress),
            Self::Responses => responses::read_reply(reply, progress),
            Self::Messages => messages::read_reply(reply, progress),
            Self::GenerateContent
                if let Some(Ok(inner)) = reply.get("response").ok().flatten().map(Object::of) =>
            {
                generate_content::read_reply(&inner, progress);
            }
            Self::GenerateContent => generate_content::read_reply(reply, progress),
            Self::Interactions => interactions::read_reply(reply, progress),
            Self::Converse => converse::read_reply(reply, progress),
            Self::Invoke => invoke::read_reply(reply, progress),
            Self::Task(task) => task.read_reply(reply, progress),
        }
    }
}

/// What a reply has said so far. Counts in streams are cumulative, so later ones replace earlier ones.
#[derive(Debug, Default)]
pub(super) struct Progress {
    id: Option<String>,
    /// The usage apart from token counts.
    usage: Usage,
    tokens: Option<Tokens>,
    /// Anthropic's usage, which arrives in parts.
    merged: serde_json::Map<String, Value>,
    /// One bit for each choice.
    begun_choices: u128,
    finished_choices: u128,
    pending: bool,
    hit_limit: bool,
    /// The latest event with output also counted it.
    counts_as_it_goes: bool,
    pub watch: StreamWatch,
    pub is_final: bool,
    /// The last event held only usage, and no content for the client.
    pub only_usage: bool,
}

impl Progress {
    pub fn into_outcome(self, background: bool) -> Outcome {
        let so_far = self.tokens.map(|tokens| Usage { tokens, ..self.usage });
        let (usage, failure) = if self.is_final && !self.pending && so_far.is_some() {
            (so_far, None)
        } else {
            (None, self.watch.failure(so_far))
        };
        Outcome {
            usage,
            id: self.id,
            unfinished: background && self.pending,
            hit_limit: self.hit_limit,
            failure: failure
                .map(|failure| if self.counts_as_it_goes { failure.fully_reported() } else { failure }),
        }
    }

    fn identify(&mut self, reply: &Object<'_>, id: &str, model: &str) {
        self.id = reply.text(id).or(self.id.take());
        self.usage.model = reply.text(model).or(self.usage.model.take());
    }

    /// Records the service tier that served the call. `auto` is ignored, since it only echoes the request.
    fn serve_at(&mut self, tier: Option<&str>) {
        if let Some(tier) = tier.filter(|tier| *tier != "auto") {
            self.usage.tier = Some(tier_name(tier));
        }
    }

    fn note_choice(&mut self, choice: &Object<'_>, finished: bool) {
        let bit = 1 << (choice.count("index").ok().flatten().unwrap_or(0) % u64::from(u128::BITS));
        self.begun_choices |= bit;
        self.finished_choices |= if finished { bit } else { 0 };
    }

    fn choices_have_finished(&self) -> bool {
        self.begun_choices != 0 && self.begun_choices == self.finished_choices
    }

    fn add_pass(&mut self, model: Option<&str>, tokens: Tokens) {
        self.usage.extra_passes.push(Pass { model: model.map(String::from), tokens });
    }

    /// OpenRouter gives `cost` in dollars, and xAI in ten-billionths of one.
    fn read_reported_cost(&mut self, usage: &Value) {
        let own_key = if usage["is_byok"] == true {
            usage["cost_details"]["upstream_inference_cost"].as_f64()
        } else {
            None
        };
        let cost = usage["cost"].as_f64().map(|cost| cost + own_key.unwrap_or(0.0));
        let cost = cost.or_else(|| usage["cost_in_usd_ticks"].as_f64().map(|ticks| ticks / 1e10));
        self.usage.reported_usd = cost.filter(|cost| *cost >= 0.0);
    }
}

/// A count in a reply, or zero. (Indexing a `Value` to read it never panics: what is absent is null.)
fn number(value: &Value) -> u64 {
    value.as_u64().or_else(|| value.as_f64().map(|number| number.ceil() as u64)).unwrap_or(0)
}

/// The total of `count` over the items of a list whose `key` is one of `wanted`, in either case.
fn total_where(list: &Value, key: &str, wanted: &[&str], count: &str) -> u64 {
    let is_wanted = |kind: &str| wanted.iter().any(|wanted| wanted.eq_ignore_ascii_case(kind));
    let matching = items(list).filter(|item| item[key].as_str().is_some_and(is_wanted));
    matching.map(|item| number(&item[count])).fold(0, u64::saturating_add)
}

/// Visits the objects of a list in a reply, up to any that cannot be read.
fn for_each<'a>(reply: &Object<'a>, name: &str, mut visit: impl FnMut(&Object<'a>)) {
    let _unreadable = reply.each(name, |item| {
        visit(item);
        Ok(())
    });
}
