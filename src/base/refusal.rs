//! Why a request did not go through. The codes are a fixed interface.

use std::time::Duration;

use http::StatusCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    BadRequest,
    /// The client left during its TLS handshake, so this is only ever recorded.
    ClientClosed,
    TooLarge,
    HeadTooLarge,
    BudgetExhausted,
    UnpricedModel,
    PolicyDenied,
    BrowserBackground,
    InternalAddress,
    CredentialScope,
    ForeignKey,
    SecretLeak,
    ApprovalDenied,
    ApprovalExpired,
    ApprovalPending,
    Superseded,
    ToolChanged,
    LimitReached,
    /// As `LimitReached`, for memory that the run's other calls will give back.
    MemoryInUse,
    RunEnded,
    UnknownRun,
    RateLimited,
    UpstreamFailed,
    Unavailable,
    UpstreamTimeout,
}

impl Reason {
    pub fn code(self) -> &'static str {
        self.on_the_wire().1
    }

    /// Whether a code is for a call that the agent did not ask for, and does not miss.
    pub fn is_unmissed(code: &str) -> bool {
        [Self::BrowserBackground, Self::ClientClosed].map(Self::code).contains(&code)
    }

    pub fn status(self) -> StatusCode {
        self.on_the_wire().0
    }

    #[cold]
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { reason: self, message: message.into(), remedy: None, retry_after: None }
    }

    fn on_the_wire(self) -> (StatusCode, &'static str) {
        match self {
            Self::BadRequest => (StatusCode::BAD_REQUEST, "bad_request"),
            Self::ClientClosed => (StatusCode::BAD_REQUEST, "client_closed"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Self::HeadTooLarge => (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "too_large"),
            // SDKs retry a 429 but not a 402.
            Self::BudgetExhausted => (StatusCode::PAYMENT_REQUIRED, "budget_exhausted"),
            Self::UnpricedModel => (StatusCode::PAYMENT_REQUIRED, "unpriced_model"),
            Self::PolicyDenied => (StatusCode::FORBIDDEN, "policy_denied"),
            Self::BrowserBackground => (StatusCode::FORBIDDEN, "browser_background"),
            Self::InternalAddress => (StatusCode::FORBIDDEN, "internal_address"),
            Self::CredentialScope => (StatusCode::FORBIDDEN, "credential_scope"),
            Self::ForeignKey => (StatusCode::FORBIDDEN, "foreign_key"),
            Self::SecretLeak => (StatusCode::FORBIDDEN, "secret_leak"),
            Self::ApprovalDenied => (StatusCode::FORBIDDEN, "approval_denied"),
            Self::ApprovalExpired => (StatusCode::FORBIDDEN, "approval_expired"),
            Self::ApprovalPending => (StatusCode::FORBIDDEN, "approval_pending"),
            Self::ToolChanged => (StatusCode::FORBIDDEN, "tool_changed"),
            Self::Superseded => (StatusCode::FORBIDDEN, "superseded"),
            Self::LimitReached => (StatusCode::FORBIDDEN, "limit_reached"),
            Self::MemoryInUse => (StatusCode::TOO_MANY_REQUESTS, "limit_reached"),
            Self::RunEnded => (StatusCode::FORBIDDEN, "run_ended"),
            Self::UnknownRun => (StatusCode::PROXY_AUTHENTICATION_REQUIRED, "unknown_run"),
            Self::RateLimited => (StatusCode::TOO_MANY_REQUESTS, "rate_limited"),
            Self::UpstreamFailed => (StatusCode::BAD_GATEWAY, "upstream_failed"),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Self::UpstreamTimeout => (StatusCode::GATEWAY_TIMEOUT, "upstream_timeout"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Refusal {
    pub reason: Reason,
    /// What was refused and why.
    pub message: String,
    /// What the operator could do to allow it. The summary of a run repeats this.
    pub remedy: Option<Remedy>,
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct Remedy {
    pub text: String,
    /// It names a flag of `run` that adds to the policy, which does nothing at a gateway.
    pub names_flag: bool,
}

impl Remedy {
    pub fn by_flag(text: String) -> Self {
        Self { text, names_flag: true }
    }
}

impl<T: Into<String>> From<T> for Remedy {
    fn from(text: T) -> Self {
        Self { text: text.into(), names_flag: false }
    }
}

impl Refusal {
    /// The refusal that broke off a connection or a body, if that is what caused this error.
    pub fn behind(error: &(dyn std::error::Error + 'static)) -> Option<Self> {
        // The `source` of an I/O error skips the error that it wraps.
        let wrapped = error.downcast_ref::<std::io::Error>().and_then(|error| Some(error.get_ref()? as _));
        error.downcast_ref().cloned().or_else(|| Self::behind(wrapped.or(error.source())?))
    }

    /// For a call that the server has acted on: a client that retried would have it done twice.
    pub fn without_retry(self) -> Self {
        match self.reason {
            Reason::MemoryInUse => Self { reason: Reason::LimitReached, retry_after: None, ..self },
            _ => Self { retry_after: None, ..self },
        }
    }

    pub fn remedy(mut self, remedy: impl Into<Remedy>) -> Self {
        self.remedy = Some(remedy.into());
        self
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)?;
        self.remedy.as_ref().map_or(Ok(()), |remedy| write!(f, " {}", remedy.text))
    }
}

impl std::error::Error for Refusal {}
