//! What a rule judges.

use std::sync::LazyLock;

use http::{HeaderMap, Method};
use serde_json::Value;

use super::form::Form;
use crate::base::money::Money;
use crate::base::target::Target;
pub use crate::tool::call::{ToolCall, ToolSource};

/// One thing that an agent wants to do: an HTTP request, or a tool call that a request carries.
#[derive(Clone, Copy)]
pub struct Action<'a> {
    pub request: Request<'a>,
    pub tool: Option<&'a ToolCall>,
    pub run: RunFacts<'a>,
}

impl<'a> Action<'a> {
    /// A connection of which only the target is known.
    pub fn unread(target: &'a Target, run: RunFacts<'a>) -> Self {
        static NO_HEADERS: LazyLock<HeaderMap> = LazyLock::new(HeaderMap::new);
        let (method, headers) = (&Method::CONNECT, &*NO_HEADERS);
        let request = Request {
            method,
            target,
            path: "",
            query: None,
            headers,
            json: None,
            form: None,
            is_metered: false,
        };
        Self { request, tool: None, run }
    }
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub method: &'a Method,
    pub target: &'a Target,
    pub path: &'a str,
    pub query: Option<&'a str>,
    pub headers: &'a HeaderMap,
    /// None until a rule needs it. Then the parsed body, or why the body is not JSON.
    pub json: Option<&'a Result<Value, String>>,
    /// As `json`, for the body as a form.
    pub form: Option<&'a Result<Form, String>>,
    /// Whether its host is a model API.
    pub is_metered: bool,
}

#[derive(Clone, Copy)]
pub struct RunFacts<'a> {
    pub profile: &'a str,
    pub owner: &'a str,
    pub is_contained: bool,
    /// None until a rule needs it.
    pub progress: Option<&'a Progress>,
}

/// The part of a run that changes, read from the store so that every process sees the same.
#[derive(Debug, Default)]
pub struct Progress {
    /// Each with the request that caused it.
    pub marks: std::collections::BTreeMap<String, String>,
    pub spent: Money,
}
