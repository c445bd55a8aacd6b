//! WebSockets. The handshake is judged like any request. After it, bytes are passed on as they are, unless the
//! host gets real keys or is metered: then whole messages are.

mod calls;
mod intake;
mod realtime;

use std::borrow::Cow;
use std::sync::Arc;

use futures_util::{Sink, SinkExt, StreamExt};
use http::header::SEC_WEBSOCKET_EXTENSIONS;
use http::{Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::sync::{Semaphore, mpsc};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};

use self::calls::SocketCalls;
use self::intake::{Counted, Intake};
use self::realtime::SessionMeter;
use super::reply_tools::KEEP_ALIVE_EVERY;
use super::reply_tools::context::ReplyContext;
use super::reply_tools::realtime::{self as session_tools, SessionReplies};
use super::reply_tools::socket::SocketReplies;
use crate::base::body::{self, Body};
use crate::base::refusal::{Reason, Refusal};
use crate::credential::scrub::Scrubber;
use crate::provider::{Endpoint, KEEP_ALIVE_FRAME};
use crate::proxy::admit::{Admitted, Billing, Outbound, cut_off};
use crate::proxy::body::buffer::MAX_BODY;
use crate::proxy::body::{frame_guard, keys};
use crate::proxy::exchange::{Alarm, Exchange, error_format, headers};
use crate::proxy::outbound::{self, meter, reply};
use crate::quota::slots::RELAY_BYTES;
use crate::upstream::dial::Duplex;

const READ_AHEAD_BYTES: usize = 16 << 20;
/// What a waiting message costs besides its content.
const QUEUED_MESSAGE_BYTES: usize = 256;

type Socket<S> = WebSocketStream<Counted<S>>;

pub async fn open(admitted: Admitted, client: OnUpgrade) -> Response<Body> {
    let (handshake, watch) = (admitted.call().head.clone(), admitted.watch());
    let is_realtime = matches!(admitted.call().endpoint, Some(Endpoint::Realtime(_)));
    let tools = is_realtime.then(|| ReplyContext::new(admitted.exchange(), admitted.call()));
    let Outbound { mut exchange, mut request, line, permit } = match admitted.into_request() {
        Ok(outbound) => outbound,
        Err(refused) => return super::http::refuse(refused).await,
    };
    let (state, run) = (exchange.state.clone(), exchange.run.clone());
    let is_read = is_realtime
        || matches!(permit.billing, Billing::Socket(_))
        || permit.settings().gets_keys(permit.target());
    if let Err(refusal) = exchange.hold(RELAY_BYTES) {
        return exchange.refuse(refusal);
    }
    let mut intakes = None;
    if is_read {
        // Compressed messages could not be read.
        request.headers_mut().remove(SEC_WEBSOCKET_EXTENSIONS);
        let intake = || exchange.account().for_body().map(Intake::new);
        match intake().and_then(|of_client| Ok((of_client, intake()?))) {
            Ok(both) => intakes = Some(both),
            Err(refusal) => return exchange.refuse(refusal),
        }
    }
    let mut response = match outbound::send(&mut exchange, request, line, &permit).await {
        Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => response,
        Ok(response) => return reply::pass_on(exchange, response, &permit, false).await,
        Err(refusal) => return exchange.refuse(refusal),
    };
    if !headers::words(response.headers(), http::header::UPGRADE)
        .map(str::to_ascii_lowercase)
        .eq(["websocket"])
    {
        return exchange.refuse(
            Reason::UpstreamFailed.because("The server switched to a protocol other than WebSocket."),
        );
    }
    let server = hyper::upgrade::on(&mut response);
    let (mut head, _) = response.into_parts();
    reply::prepare(&mut exchange, &mut head, &permit);
    headers::set_websocket(&mut head.headers);
    state.spawn(async move {
        let Ok((client, server)) = tokio::try_join!(client, server) else { return };
        let (client, server) = (watch.guard(TokioIo::new(client)), watch.guard_server(TokioIo::new(server)));
        let session = SessionMeter::new(&exchange, &permit);
        let relaying = async {
            if let Some((of_client, of_server)) = intakes {
                let calls = SocketCalls::new(&exchange, &handshake, &permit);
                relay(
                    socket(client, Role::Server, of_client).await,
                    socket(server, Role::Client, of_server).await,
                    &exchange,
                    calls,
                    session.as_ref(),
                    tools.as_ref(),
                )
                .await;
            } else {
                frame_guard::copy(client, server, &exchange).await.ok();
            }
        };
        tokio::select! {
            () = relaying => {}
            () = cut_off(&run) => {}
            () = watch.withdrawn() => {}
        }
        if let Some(session) = session {
            session.settle(&mut exchange);
        }
    });
    Response::from_parts(head, body::whole(""))
}

async fn socket<S: Duplex>(stream: S, role: Role, intake: Intake) -> (Socket<S>, Intake) {
    let config = WebSocketConfig::default()
        .read_buffer_size(8 << 10)
        .max_message_size(Some(MAX_BODY))
        .max_frame_size(Some(MAX_BODY));
    (WebSocketStream::from_raw_socket(intake.counting(stream), role, Some(config)).await, intake)
}

/// Each side's pings are answered here, so pongs are not passed on. `session` and `tools` are a realtime session's.
async fn relay(
    (client, of_client): (Socket<impl Duplex>, Intake),
    (server, of_server): (Socket<impl Duplex>, Intake),
    exchange: &Exchange,
    calls: Option<SocketCalls<'_>>,
    session: Option<&SessionMeter<'_>>,
    tools: Option<&ReplyContext>,
) {
    let ((to_client, mut from_client), (mut to_server, mut from_server)) = (client.split(), server.split());
    let to_client = tokio::sync::Mutex::new(to_client);
    let outward = async {
        while let Some((message, _waiting)) = of_client.next(&mut from_client).await {
            let is_open_call = || calls.as_ref().is_some_and(SocketCalls::any_open);
            let metered = calls.as_ref().filter(|_| message.is_text() || message.is_binary());
            let (message, had_key) = match message {
                Message::Pong(_) => continue,
                // The server is not told yet, so that it still reports what the open calls cost.
                Message::Close(_) if is_open_call() => break,
                message if metered.is_some() => with_stand_ins(exchange, message).await,
                message => (message, false),
            };
            let (scrubber, data) = (exchange.state.keyring.scrubber(), message.clone().into_data());
            if let Some(found) = exchange.compute(data.len(), || scrubber.leaks(&data).next()).await {
                Alarm::of(exchange).raise(keys::refusal(&exchange.state, &found, frame_guard::PLACE));
                let close = CloseFrame { code: CloseCode::Policy, reason: Reason::SecretLeak.code().into() };
                to_client.lock().await.send(Message::Close(Some(close))).await.ok();
                break;
            }
            let admitted = match (metered, tools.filter(|_| message.is_text() || message.is_binary())) {
                (Some(calls), _) => keeping_alive(&to_client, calls.admit(message, had_key)).await,
                (None, Some(tools)) => {
                    session_tools::admit(tools, &data).await.map(|()| message).map_err(as_event)
                }
                (None, None) => Ok(message),
            };
            let message = match admitted {
                Ok(message) => message,
                Err(error) => {
                    to_client.lock().await.send(Message::text(error)).await.ok();
                    continue;
                }
            };
            if let Some(session) = session.filter(|_| message.is_text() || message.is_binary()) {
                session.read_sent(&data);
            }
            if to_server.send(message).await.is_err() {
                break;
            }
        }
        to_client.lock().await.flush().await.ok();
        if let Some(calls) = &calls {
            tokio::time::timeout(meter::DRAIN_AFTER_DISCONNECT, calls.all_closed()).await.ok();
        }
    };
    // Reading runs ahead of a tool call that waits for a person, so that its response is settled meanwhile.
    let room = Semaphore::new(if calls.is_some() || tools.is_some() { READ_AHEAD_BYTES } else { 1 });
    let (read, mut unsent) = mpsc::unbounded_channel();
    let reading = async {
        let (read, most) = (read, room.available_permits());
        while let Some((message, waiting)) = of_server.next(&mut from_server).await {
            let observed = match (&message, &calls) {
                (Message::Pong(_), _) => continue,
                (Message::Text(_) | Message::Binary(_), Some(calls)) => {
                    Some(calls.observe(&message.clone().into_data()).await)
                }
                _ => None,
            };
            if let Some(session) = session {
                exchange.compute(message.len(), || session.read(&message.clone().into_data())).await;
            }
            let space = room.acquire_many((message.len() + QUEUED_MESSAGE_BYTES).min(most) as u32).await;
            let clean = exchange
                .compute(message.len(), || scrubbed(&exchange.state.keyring.scrubber(), message))
                .await;
            read.send((clean, observed, (space, waiting))).ok();
            if session.and_then(SessionMeter::exhausted).is_some() {
                break;
            }
        }
        drop(read);
        std::future::pending().await
    };
    let inward = async {
        let (mut replies, mut session_replies) = (SocketReplies::default(), SessionReplies::default());
        while let Some((message, observed, _space)) = unsent.recv().await {
            let passed = match (observed, tools) {
                (Some(observed), _) => keeping_alive(&to_client, replies.pass(message, observed)).await,
                (None, Some(tools)) => session_replies.pass(tools, message).await.map_err(as_event),
                (None, None) => Ok(vec![message]),
            };
            let must_close = passed.is_err();
            for message in passed.unwrap_or_else(|error| vec![Message::text(error)]) {
                to_client.lock().await.send(message).await.ok();
            }
            if must_close {
                break;
            }
        }
    };
    tokio::select! {
        () = outward => {}
        () = reading => {}
        () = inward => {}
    }
    let limit = of_client.refusal().or_else(|| of_server.refusal()).or_else(|| session?.exhausted());
    let farewell = limit.map(|limit| cut_by(exchange, limit));
    let close_client = async {
        let mut to_client = to_client.lock().await;
        if let Some(farewell) = farewell {
            to_client.send(farewell).await.ok();
        }
        to_client.close().await
    };
    let closing = async { tokio::join!(to_server.close(), close_client) };
    tokio::time::timeout(std::time::Duration::from_secs(2), closing).await.ok();
}

fn as_event(refusal: Refusal) -> String {
    error_format::as_frame(&refusal, None)
}

/// A message to a model with stand-ins for the real keys in it, and whether it had any.
async fn with_stand_ins(exchange: &Exchange, message: Message) -> (Message, bool) {
    let data = message.clone().into_data();
    match exchange.compute(data.len(), || keys::replaced(exchange, &data)).await {
        Some(clean) => (Message::text(String::from_utf8_lossy(&clean).as_ref()), true),
        None => (message, false),
    }
}

/// Keeps the client from timing out while a call waits for a person or for money. It would send the call again.
async fn keeping_alive<T>(
    client: &tokio::sync::Mutex<impl Sink<Message> + Unpin>,
    wait: impl Future<Output = T>,
) -> T {
    let reminding = async {
        loop {
            tokio::time::sleep(KEEP_ALIVE_EVERY).await;
            client.lock().await.send(Message::text(KEEP_ALIVE_FRAME)).await.ok();
        }
    };
    tokio::select! {
        biased;
        output = wait => output,
        output = reminding => output,
    }
}

/// Records the refusal, and gives the message that closes the socket with it.
fn cut_by(socket: &Exchange, refusal: Refusal) -> Message {
    let mut exchange = Exchange::open(socket.state.clone(), socket.run.clone());
    exchange.record.action = socket.record.action.clone();
    let code = if refusal.reason == Reason::BudgetExhausted { CloseCode::Policy } else { CloseCode::Size };
    let reason = format!("Tollgate: {}", exchange.note(refusal).reason.code());
    Message::Close(Some(CloseFrame { code, reason: reason.into() }))
}

fn scrubbed(scrubber: &Arc<Scrubber>, mut message: Message) -> Message {
    match &mut message {
        Message::Text(text) | Message::Close(Some(CloseFrame { reason: text, .. })) => {
            if let Cow::Owned(clean) = scrubber.scrub_text(text) {
                *text = clean.into();
            }
        }
        Message::Binary(data) | Message::Ping(data) | Message::Pong(data) => {
            if let Cow::Owned(clean) = scrubber.scrub(data) {
                *data = clean.into();
            }
        }
        Message::Close(None) | Message::Frame(_) => {}
    }
    message
}
