//! One request to a model: read once, then sent as it came or with the fewest changes.

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_TYPE;

use super::content::COMPACTION_PROMPT_TOKENS;
use super::demand::Demand;
use super::endpoint::Route;
use super::format::form_as_json;
use super::json::{Object, Parsed};
use super::price::{has_local_tag, is_open_weights};
use super::reader::ReplyReader;
use crate::config::meter::Api;

/// Providers' token counts are estimates, so 5% plus this many tokens are added.
const COUNT_MARGIN_TOKENS: u64 = 32;
/// Headers in which Vertex and Bedrock take a service tier.
const TIER_HEADERS: &[&str] = &[
    "x-vertex-ai-llm-shared-request-type",
    "x-amzn-bedrock-service-tier",
    "x-amzn-bedrock-performanceconfig-latency",
];
/// Substrings of the names of models that run tools or other models without being asked to.
const AGENT_MODELS: &[&str] = &["compound", "deep-research", "multi-agent", "sonar", ":online", "@preset"];
const AZURE_STREAM_OPTIONS_SINCE: &str = "2024-09-01";

#[derive(Clone)]
pub struct ModelCall {
    pub(super) route: Route,
    pub(super) demand: Demand,
    pub(super) original: Bytes,
    pub(super) model: String,
}

/// A POST to the free token-count endpoint on the call's own host.
#[derive(Clone, Debug)]
pub struct CountRequest {
    pub path: String,
    pub body: Bytes,
}

impl ModelCall {
    /// Refuses a body in which anything that the cost depends on could be read in two ways.
    pub fn parse(route: &Route, headers: &HeaderMap, body: Bytes) -> Result<Self, String> {
        let form = form_as_json(route.format(), headers, &body)?;
        let json = form.as_ref().map_or(&*body, String::as_bytes);
        let object = Object::parse(json)?.in_either_case(route.format().takes_either_case());
        let named = match &route.model {
            Some(model) => model.clone(),
            None => route.format().model(route, &object)?,
        };
        let model = route.service.model_behind(&named).to_owned();

        let mut demand = Demand { regional: route.regional, ..Demand::default() };
        route.format().read_request(route, &model, &object, &mut demand)?;
        if form.is_none() {
            read_headers(headers, &mut demand)?;
        }
        demand.compacts |= route.is_compaction;
        if route.is_bare {
            demand.limit_fields.clear();
        }
        let lower_case = model.to_ascii_lowercase();
        if AGENT_MODELS.iter().any(|part| lower_case.contains(part)) {
            demand.cannot_bound("the model", &model, "runs tools at the provider any number of times");
        }
        Ok(Self { route: route.clone(), demand, original: body, model })
    }

    /// With any deployment name or alias resolved.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// Whether its model's name could be a router's alias, and no reply has shown what that stands for.
    pub fn may_be_new_alias(&self) -> bool {
        self.demand.is_alias_untried && !is_open_weights(&self.model) && !has_local_tag(&self.model)
    }

    /// Whether its reply comes before the provider has done the work.
    pub fn is_background(&self) -> bool {
        self.demand.background
    }

    pub fn route(&self) -> &Route {
        &self.route
    }

    /// Azure rejects `stream_options` under an older `api-version`. Such a stream then reports no usage.
    pub fn read_query(&mut self, query: &str) {
        let mut fields = form_urlencoded::parse(query.as_bytes());
        let is_old = fields.any(|(name, version)| {
            name == "api-version" && version.starts_with("20") && *version < *AZURE_STREAM_OPTIONS_SINCE
        });
        self.demand.ask_for_usage &= !(is_old && self.route.service.api == Api::Azure);
    }

    pub fn is_countable(&self) -> bool {
        self.route.count_path.is_some() && !self.demand.uncountable
    }

    pub fn count_request(&self) -> Option<CountRequest> {
        let path = self.route.count_path.clone().filter(|_| self.is_countable())?;
        let body = self.route.format().count_body(&self.route, &self.object(&self.original).ok()?).ok()??;
        Some(CountRequest { path, body: body.into() })
    }

    /// The counted input tokens, with a margin.
    pub fn read_count(&self, reply: &[u8]) -> Option<u64> {
        let reply = Object::parse(reply).ok()?;
        let counted = reply.count(self.route.format().count_field()).ok()??;
        // A count leaves out the instructions for a compaction.
        let margin = COUNT_MARGIN_TOKENS + if self.demand.compacts { COMPACTION_PROMPT_TOKENS } else { 0 };
        Some(counted.saturating_add(counted / 20).saturating_add(margin))
    }

    /// What to send. A limit is only ever lowered or added, never raised.
    pub fn body(&self, output_limit: Option<u64>) -> Bytes {
        // `parse` has read every object that an edit opens. Should one still fail, an empty body is
        // refused by the provider, where the original would run without its limit.
        self.edited(output_limit).unwrap_or_default()
    }

    pub fn reader(&self, reply_headers: &HeaderMap) -> ReplyReader {
        ReplyReader::new(self.route.format(), reply_headers)
            .of_background_job(self.demand.background)
            .hiding_usage(self.demand.ask_for_usage)
    }

    fn edited(&self, output_limit: Option<u64>) -> Parsed<Bytes> {
        let mut body = self.original.clone();
        if self.demand.ask_for_usage {
            body = self.object(&body)?.with(&["stream_options", "include_usage"], "true")?.into();
        }
        let asked = self.demand.limit();
        let lowered = output_limit.filter(|limit| asked.is_none_or(|asked| *limit < asked));
        let Some(limit) = lowered.or(asked.filter(|_| self.demand.copy_limit)) else { return Ok(body) };
        for field in
            self.demand.limit_fields.iter().filter(|field| field.value.is_none_or(|value| value > limit))
        {
            body = self.object(&body)?.with(field.path, &limit.to_string())?.into();
        }
        Ok(body)
    }

    fn object<'a>(&self, body: &'a [u8]) -> Parsed<Object<'a>> {
        Ok(Object::parse(body)?.in_either_case(self.route.format().takes_either_case()))
    }
}

/// Leaves out the body, which is the user's data and may be huge.
impl std::fmt::Debug for ModelCall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ModelCall")
            .field("model", &self.model)
            .field("demand", &self.demand)
            .finish_non_exhaustive()
    }
}

fn read_headers(headers: &HeaderMap, demand: &mut Demand) -> Parsed<()> {
    let values = |name: &str| {
        let all = headers.get_all(name).iter();
        all.map(|value| String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase()).collect::<Vec<_>>()
    };
    // The same bytes can be valid as JSON and as a form or protobuf message with a different meaning.
    if values(CONTENT_TYPE.as_str()).iter().any(|kind| kind.contains("multipart") || kind.contains("proto")) {
        return Err("a model call must be sent as application/json".to_owned());
    }
    demand.million_token_context |= values("anthropic-beta").iter().any(|betas| betas.contains("context-1m"));
    for tier in TIER_HEADERS.iter().flat_map(|name| values(name)) {
        demand.ask_for_tier(&tier);
    }
    Ok(())
}
