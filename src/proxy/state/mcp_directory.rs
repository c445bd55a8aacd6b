//! What the proxy remembers about MCP: the endpoints that have answered in it, the open legacy streams, and the calls
//! that can still be cancelled.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use http::Uri;
use parking_lot::{Mutex, RwLock};
use percent_encoding::percent_decode_str;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::base::crypto::hash;
use crate::base::json::one_or_many;
use crate::base::target::Target;
use crate::matcher::scope::PathReadings;
use crate::run::Run;
use crate::store::{self, Lock, Store};
use crate::tool::call::ToolCall;
use crate::tool::mcp::Messages;

const ENDPOINTS_CHANGED: &str = "mcp endpoints";
const MAX_ENDPOINTS: usize = 100_000;
/// Refusals that wait for a legacy client to read them. A client that reads nothing loses the later ones.
const MAX_INJECTED: usize = 256;
const MAX_APPROVED: usize = 32;

#[derive(Default)]
pub struct Directory {
    /// Paths, by `host:port`.
    endpoints: RwLock<HashMap<String, HashSet<String>>>,
    streams: RwLock<HashMap<Target, Vec<Stream>>>,
    cancellable: Arc<Mutex<HashMap<String, Arc<CancellationToken>>>>,
    /// The latest approved calls over stdio, where an answer does not come as the reply to its request.
    approved: Mutex<std::collections::VecDeque<(String, ToolCall, String)>>,
    pub tasks: super::mcp_tasks::Tasks,
}

/// What a client sends to an MCP server, in one request or one line.
pub struct McpMessage {
    pub server: String,
    /// None for a request with no body, such as the GET that opens a stream.
    pub content: Option<Arc<Messages>>,
    /// The stream on which its answers arrive, under the 2024-11-05 transport.
    pub legacy: Option<Session>,
    /// Tells apart the clients of one run, whose request ids may be the same.
    pub client: String,
}

struct Stream {
    run: String,
    server: String,
    /// The path and query that it told the client to POST to.
    post_to: String,
    session: Session,
}

/// A way into the event stream of one legacy session.
#[derive(Clone)]
pub struct Session(mpsc::Sender<Bytes>);

impl Session {
    /// The legacy transport has no batches, so each answer is an event.
    pub fn inject(&self, answers: &serde_json::Value) {
        for answer in one_or_many(answers) {
            self.0.try_send(format!("event: message\ndata: {answer}\n\n").into()).ok();
        }
    }
}

pub fn endpoints_lock() -> Lock {
    Lock::named(ENDPOINTS_CHANGED)
}

/// One spelling for the paths that a server is likely to treat alike.
fn plain_path(path: &str) -> String {
    let path = path.split('?').next().unwrap_or_default();
    percent_decode_str(path).decode_utf8_lossy().trim_end_matches('/').to_lowercase()
}

/// The name of a server that the config does not name. It always has a slash, which that of a stdio server cannot.
pub fn endpoint_at(target: &Target, path: &str) -> String {
    let path = plain_path(path);
    format!("{}/{}", target.authority(), path.strip_prefix('/').unwrap_or(&path))
}

/// The server whose legacy POST endpoint this is, if the run opened its stream through another process.
pub async fn legacy_server(store: &Store, run: &Run, endpoint: &str) -> store::Result<Option<String>> {
    let (root, place) = (run.root().to_owned(), hash([endpoint.as_bytes()]));
    store.read(move |tx| tx.server_of_stream(&root, place)).await
}

impl Directory {
    /// An ambiguous path may be any of its host's endpoints.
    pub fn is_known_endpoint(&self, target: &Target, path: &str) -> bool {
        let endpoints = self.endpoints.read();
        !endpoints.is_empty()
            && endpoints.get(&target.authority()).is_some_and(|paths| {
                paths.contains(&plain_path(path)) || PathReadings::of(path).ambiguity.is_some()
            })
    }

    /// Only a server's own answer counts. Otherwise one agent could have any endpoint refuse everybody's uploads.
    pub fn learn(&self, store: &Store, target: &Target, path: &str) {
        let (host, path) = (target.authority(), plain_path(path));
        if self.endpoints.read().get(&host).is_some_and(|paths| paths.contains(&path)) {
            return;
        }
        let mut endpoints = self.endpoints.write();
        if endpoints.values().map(HashSet::len).sum::<usize>() < MAX_ENDPOINTS {
            endpoints.entry(host.clone()).or_default().insert(path.clone());
            store.persist(endpoints_lock(), move |tx| {
                tx.add_mcp_endpoint(&host, &path)?;
                tx.signal(ENDPOINTS_CHANGED)
            });
        }
    }

    pub async fn load(&self, store: &Store) -> store::Result<()> {
        let all = store.read(|tx| tx.mcp_endpoints()).await?;
        let mut endpoints = self.endpoints.write();
        for (host, path) in all {
            endpoints.entry(host).or_default().insert(path);
        }
        Ok(())
    }

    /// Keeps up with what other processes learn.
    pub async fn follow(&self, store: &Store) {
        let mut changes = store.subscribe(ENDPOINTS_CHANGED);
        loop {
            self.load(store).await.ok();
            changes.changed().await;
        }
    }

    /// Registers a legacy stream for as long as the returned receiver lives.
    pub fn open_stream(
        &self,
        store: &Store,
        run: &Run,
        target: &Target,
        server: String,
        post_to: String,
    ) -> mpsc::Receiver<Bytes> {
        self.learn(store, target, &post_to);
        let (root, name) = (run.root().to_owned(), server.clone());
        let place = hash([endpoint_at(target, &post_to).as_bytes()]);
        store.persist(run.lock(), move |tx| tx.set_server_of_stream(&root, place, &name));
        let (sender, injected) = mpsc::channel(MAX_INJECTED);
        let mut streams = self.streams.write();
        streams.retain(|_, open| {
            open.retain(|stream| !stream.session.0.is_closed());
            !open.is_empty()
        });
        streams.entry(target.clone()).or_default().push(Stream {
            run: run.id.clone(),
            server,
            post_to,
            session: Session(sender),
        });
        injected
    }

    /// The server whose legacy POST endpoint this is, and the session if it is this run's.
    pub fn session_for(&self, run: &Run, target: &Target, url: &Uri) -> Option<(String, Option<Session>)> {
        let streams = self.streams.read();
        let open = streams.get(target)?.iter().filter(|stream| !stream.session.0.is_closed());
        let (path, mut same_path) = (plain_path(url.path()), None);
        let could_be_any = PathReadings::of(url.path()).ambiguity.is_some();
        for stream in open.filter(|stream| could_be_any || plain_path(&stream.post_to) == path) {
            if stream.run == run.id && url.path_and_query().is_some_and(|given| *given == stream.post_to) {
                return Some((stream.server.clone(), Some(stream.session.clone())));
            }
            same_path = Some((stream.server.clone(), None));
        }
        same_path
    }

    /// Lets the client cancel the requests in this message.
    pub fn watch(&self, run: &Run, message: &McpMessage) -> Option<Cancellable> {
        let keys: Vec<_> =
            message.content.as_ref()?.request_ids().iter().map(|id| call_key(run, message, id)).collect();
        let token = Arc::new(CancellationToken::new());
        self.cancellable.lock().extend(keys.iter().map(|key| (key.clone(), token.clone())));
        Some(Cancellable { all: self.cancellable.clone(), keys, token, session: message.legacy.clone() })
    }

    /// Remembers an approved call on stdio until its answer comes.
    pub fn expect_answer(&self, run: &Run, messages: &Messages, tool: &ToolCall, approval: &str) {
        let key = [&run.id, &tool.server, &messages.request_ids().concat()].map(String::as_str).join("\n");
        let mut approved = self.approved.lock();
        approved.push_front((key, tool.clone(), approval.to_owned()));
        approved.truncate(MAX_APPROVED);
    }

    /// The call with this request id, and the approval that released it.
    pub fn approved_call(&self, run: &Run, server: &str, id: &str) -> Option<(ToolCall, String)> {
        let (key, mut approved) = ([&run.id, server, id].join("\n"), self.approved.lock());
        let index = approved.iter().position(|(known, ..)| *known == key)?;
        approved.remove(index).map(|(_, call, approval)| (call, approval))
    }

    pub fn cancel(&self, run: &Run, message: &McpMessage, id: &str) {
        self.cancellable.lock().get(&call_key(run, message, id)).into_iter().for_each(|token| token.cancel());
    }
}

fn call_key(run: &Run, message: &McpMessage, id: &str) -> String {
    [&run.id, &message.server, &message.client, id].join("\n")
}

pub struct Cancellable {
    all: Arc<Mutex<HashMap<String, Arc<CancellationToken>>>>,
    keys: Vec<String>,
    token: Arc<CancellationToken>,
    session: Option<Session>,
}

impl Cancellable {
    /// A legacy client that closes its stream has given up all its calls.
    pub async fn cancelled(&self) {
        match &self.session {
            Some(session) => drop(self.token.run_until_cancelled(session.0.closed()).await),
            None => self.token.cancelled().await,
        }
    }
}

impl Drop for Cancellable {
    fn drop(&mut self) {
        let mut all = self.all.lock();
        for key in &self.keys {
            if all.get(key).is_some_and(|token| Arc::ptr_eq(token, &self.token)) {
                all.remove(key);
            }
        }
    }
}
