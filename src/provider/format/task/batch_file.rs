//! The input file of an OpenAI batch. It is read as it is uploaded, since the call that starts the batch only names it.

use bytes::Bytes;
use http::HeaderMap;

use super::batch::{self, MAX_REQUESTS};
use super::form::batch_input;
use crate::provider::call::ModelCall;
use crate::provider::demand::{CacheWrite, shown};
use crate::provider::endpoint::{Route, openai_format};
use crate::provider::format::Format;
use crate::provider::json::{Object, Parsed};
use crate::provider::price::Prices;
use crate::provider::usage::{Tokens, Usage};

/// What a batch of an uploaded file can use.
#[derive(Debug)]
pub struct BatchFile {
    pub model: String,
    /// Or why there is no bound.
    pub most_usage: Result<Usage, String>,
}

impl BatchFile {
    /// A larger upload streams, and is not read.
    pub const MAX_BYTES: usize = 16 << 20;

    /// The file in an upload whose purpose is a batch.
    pub fn content_in(headers: &HeaderMap, upload: &Bytes) -> Option<Bytes> {
        batch_input(headers, upload)
    }

    /// Visits the body of each request, with its format if that is metered. A line that is no request has an empty body.
    pub fn each_request(
        content: &[u8],
        mut visit: impl FnMut(Option<Format>, &[u8]) -> Parsed<()>,
    ) -> Parsed<()> {
        let lines = content.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
        lines.zip(1..).try_for_each(|(line, number)| {
            if number > MAX_REQUESTS {
                return Err(format!("a batch may have {MAX_REQUESTS} requests"));
            }
            let mut read = || {
                let request = Object::parse(line).unwrap_or_default();
                let url = request.name("url")?.unwrap_or_default();
                let path: Vec<_> = url.trim_start_matches("/v1").split('/').skip(1).collect();
                let format =
                    if path == ["responses"] { Some(Format::Responses) } else { openai_format(&path) };
                visit(format, request.get("body")?.map_or("{}", |body| body.get()).as_bytes())
            };
            read().map_err(|why| format!("request {number}: {why}"))
        })
    }

    /// `route` is that of the upload.
    pub fn read(route: &Route, prices: &Prices, content: &Bytes) -> Self {
        let (mut model, mut total, mut longest) = (None, Tokens::default(), 1);
        let read = Self::each_request(content, |format, body| {
            let route =
                Route { format: format.ok_or("it is not a call that can be metered")?, ..route.clone() };
            // This also stands for a missing body, and is then no slice of `content`.
            if body == b"{}" {
                return Err("it has no body".into());
            }
            let call = ModelCall::parse(&route, &HeaderMap::new(), content.slice_ref(body))?;
            if model.get_or_insert_with(|| call.model().to_owned()).as_str() != call.model() {
                return Err(format!("it names a second model, `{}`", shown(call.model())));
            }
            let tokens = most_tokens(&call, prices)?;
            (total, longest) = (total.plus(tokens), longest.max(tokens.prompt()));
            Ok(())
        });
        // A band is chosen by the mean prompt, so this count puts all of them in the band of the longest.
        let read =
            read.and_then(|()| model.as_ref().map(drop).ok_or_else(|| "there is no request".to_owned()));
        let most_usage = read.map(|()| batch::usage(total, total.prompt() / longest));
        Self { model: model.unwrap_or_default(), most_usage }
    }
}

/// Each token is put in the dearest class that it could be billed in.
fn most_tokens(call: &ModelCall, prices: &Prices) -> Parsed<Tokens> {
    let quote = prices.quote(call).map_err(|_| "its model has no price")?;
    let demand = quote.demand();
    if let Some(why) = quote.unbounded() {
        return Err(why.to_owned());
    } else if demand.most_usage.is_some() || demand.opaque_input || demand.tool_search.is_some() {
        return Err("it has media, stored context or a tool search".into());
    } else if quote.needs_limit() || demand.tier.is_some() || demand.searches_once {
        return Err("it has no output limit, or has a service tier or a search".into());
    }
    let per_choice = quote.output_tokens().saturating_add(demand.predicted_tokens);
    let tokens =
        Tokens { audio_output: per_choice.saturating_mul(demand.choices.max(1)), ..Tokens::default() };
    Ok(match demand.cache_write {
        CacheWrite::Long => Tokens { cache_write_long: quote.input_tokens(), ..tokens },
        _ => Tokens { cache_write: quote.input_tokens(), ..tokens },
    })
}
