//! MCP: the stdio transport, the early answer that the legacy transport needs, and filtering what servers say.

mod filter;
pub mod stdio;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use serde_json::Value;

pub use self::filter::ServerFilter;
pub use self::stream::filtered;
use crate::base::body::{self, Body};
use crate::proxy::exchange::Exchange;
use crate::proxy::state::ProxyState;
use crate::proxy::state::mcp_directory::Session;
use crate::tool::mcp::Messages;

/// How long a POST of the legacy transport waits for its real status, before it is answered as accepted.
const ACCEPT_AFTER: Duration = Duration::from_millis(500);

/// Answers a request that is not for the server.
pub fn answer_locally(mut exchange: Exchange, session: Option<Session>, answer: &Value) -> Response<Body> {
    exchange.is_recorded = false;
    if let Some(session) = session {
        session.inject(answer);
        return accepted();
    }
    let mut response = Response::new(body::whole(answer.to_string()));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

fn accepted() -> Response<Body> {
    let mut accepted = Response::new(body::whole("Accepted"));
    *accepted.status_mut() = StatusCode::ACCEPTED;
    accepted
}

/// A legacy client sends nothing more, not even a cancellation, until its POST is answered. So a call that is
/// held is answered as accepted, and goes on without the connection.
pub async fn accept_early(
    state: &ProxyState,
    session: Session,
    passing: impl Future<Output = Response<Body>> + Send + 'static,
    content: Arc<Messages>,
) -> Response<Body> {
    let (answer, answered) = tokio::sync::oneshot::channel::<Response<Body>>();
    state.spawn(async move {
        if let Err(late) = answer.send(passing.await)
            && !late.status().is_success()
            && let Some(failure) =
                content.refusal(&format!("Tollgate: the server answered {}.", late.status()), false)
        {
            session.inject(&failure);
        }
    });
    tokio::time::timeout(ACCEPT_AFTER, answered).await.ok().and_then(Result::ok).unwrap_or_else(accepted)
}
