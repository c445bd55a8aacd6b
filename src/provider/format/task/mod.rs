//! Billed calls that are not a turn of a conversation. None takes an output limit, so each request gives the most
//! usage that it can have, and that is priced as a reply's would be.

mod audio;
mod batch;
mod batch_file;
mod duration;
mod form;
mod images;

pub use self::batch_file::BatchFile;
pub use self::form::form_as_json;
use super::{Progress, for_each, number};
use crate::provider::demand::Demand;
use crate::provider::json::{Object, Parsed, each_item};
use crate::provider::usage::{Tokens, Usage};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Task {
    /// OpenAI's image generations and edits.
    Images,
    Speech,
    /// Also translations.
    Transcription,
    /// The web search that Codex calls by itself.
    Search,
    /// Vertex's `predict`, for embedding models.
    TextEmbedding,
    /// OpenAI's, whose requests are in a file that was uploaded earlier.
    FileBatch,
    /// Anthropic's, whose requests are in the body.
    MessageBatch,
    /// A whole session on a WebSocket, whose events [`crate::provider::Session`] reads.
    Realtime,
}

impl Task {
    pub(super) fn model(self, body: &Object<'_>) -> Parsed<Option<String>> {
        let named = body.name("model")?.map(String::from);
        match self {
            Self::MessageBatch if named.is_none() => batch::first_model(body),
            _ => Ok(named),
        }
    }

    pub(super) fn read_request(self, model: &str, body: &Object<'_>, demand: &mut Demand) -> Parsed<()> {
        let most = match self {
            Self::Images => images::most_usage(model, body, demand)?,
            Self::Speech => audio::most_for_speech(body)?,
            Self::Transcription => audio::most_for_transcription(body, demand)?,
            Self::Search => searches(body)?,
            Self::TextEmbedding => most_for_embedding(model, body, demand)?,
            Self::FileBatch => batch::most_for_file(body, demand)?,
            Self::MessageBatch => batch::most_for_messages(model, body, demand)?,
            Self::Realtime => session(model, demand),
        };
        demand.most_usage = Some(Box::new(most));
        Ok(())
    }

    pub(super) fn read_reply(self, reply: &Object<'_>, progress: &mut Progress) {
        match self {
            Self::Images => images::read_reply(reply, progress),
            Self::Speech | Self::Transcription => audio::read_reply(reply, progress),
            Self::Search | Self::Realtime => {}
            Self::TextEmbedding => read_predictions(reply, progress),
            Self::FileBatch => batch::read_status(reply, progress),
            Self::MessageBatch => batch::read_result(reply, progress),
        }
    }
}

/// No tokeniser makes more than one token of a byte.
fn bytes_of(body: &Object<'_>, name: &str) -> Parsed<u64> {
    Ok(body.get(name)?.map_or(0, |raw| raw.get().len() as u64))
}

fn count_of(body: &Object<'_>, name: &str) -> Parsed<u64> {
    let mut count = 0;
    if let Some(list) = body.get(name)? {
        each_item(list, |_| {
            count += 1;
            Ok(())
        })?;
    }
    Ok(count)
}

/// The reply has no usage, so each query is taken for one search, and a call with none for one too.
fn searches(body: &Object<'_>) -> Parsed<Usage> {
    let commands = body.object("commands")?;
    let queries = commands.members().filter(|(name, _)| name.ends_with("_query"));
    let web_searches = queries.map(|(name, _)| count_of(&commands, name)).sum::<Parsed<u64>>()?.max(1);
    Ok(Usage { web_searches, ..Usage::default() })
}

/// Only gives an approval something to set aside.
fn session(model: &str, demand: &mut Demand) -> Usage {
    let why = "starts responses by itself";
    demand.cannot_bound("a realtime session with", model, why);
    Usage { tokens: Tokens { audio_output: 1_000_000, ..Tokens::default() }, ..Usage::default() }
}

fn most_for_embedding(model: &str, body: &Object<'_>, demand: &mut Demand) -> Parsed<Usage> {
    body.each("instances", |instance| {
        if instance.first_of(&["image", "video"])?.is_some() {
            demand.cannot_bound("the model", model, "bills for media by the item");
        }
        Ok(())
    })?;
    let tokens = Tokens { input: bytes_of(body, "instances")?, ..Tokens::default() };
    Ok(Usage { tokens, ..Usage::default() })
}

fn read_predictions(reply: &Object<'_>, progress: &mut Progress) {
    let mut input = 0_u64;
    for_each(reply, "predictions", |prediction| {
        let statistics = prediction.object("embeddings").unwrap_or_default().tree("statistics");
        input = input.saturating_add(number(&statistics["token_count"]));
    });
    progress.tokens = (input > 0).then(|| Tokens { input, ..Tokens::default() });
}
