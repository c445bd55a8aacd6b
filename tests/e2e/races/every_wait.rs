//! At every wait of every protocol, the policy, a mark, a price or the run's state changes. No call may then be
//! admitted against the rules in force, and none that is admitted may go on against them.
//!
//! The seed picks the changes for each wait. Set `TOLLGATE_RACE_SEED` to try others.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;
use tollgate::approval::decide;
use tollgate::base::crypto::hash;
use tollgate::base::money::Money;
use tollgate::base::refusal::Reason;
use tollgate::base::target::Target;
use tollgate::lifecycle;
use tollgate::provider::{ClientFrame, Endpoint, client_frame, known_service};
use tollgate::proxy::admit::{self, Admitted, Candidate, Refused};
use tollgate::proxy::exchange::Exchange;
use tollgate::proxy::state::ProxyState;
use tollgate::run::{EndReason, Run, marks};
use tollgate::tool::call::{ToolCall, ToolSource};

use super::*;

const MARK: &str = r#"'"untrusted" in run.marks'"#;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scene {
    /// Its body trickles in for a rule. Then come DNS, a key from a command, a flat price, its marks and TLS.
    Upload,
    /// Held for a person.
    Held,
    /// A model call that waits for one in flight.
    Money,
    /// A model call that has its input counted, and then waits for a top-up.
    TopUp,
    SocketCall,
    McpOverHttp,
    McpStdio,
    ReplyTool,
    UnreadTls,
    Tcp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Change {
    Reload(&'static str),
    /// The config has had a rule on the mark from the start.
    Mark(&'static str),
    Stop,
    Reprice,
    /// A reload and a mark that change no verdict.
    Harmless,
}

struct Trial {
    scene: Scene,
    change: Change,
    port: u16,
    /// Keeps the key of one trial from being cached for the next.
    number: usize,
}

impl Trial {
    /// Puts in force the config from before the change, or from after it.
    fn configure(&self, proxy: &mut InProcess, is_changed: bool) {
        let (action, when) = match self.change {
            Change::Reload(action) if is_changed => (action, "'true'"),
            Change::Mark(action) => (action, MARK),
            Change::Harmless => ("deny", MARK),
            _ => ("deny", "'false'"),
        };
        let price = if is_changed && self.change == Change::Reprice { 0.5 } else { 0.1 };
        let budget = match self.scene {
            Scene::Money | Scene::SocketCall => 0.15,
            Scene::TopUp => 0.000_001,
            _ => 5.0,
        };
        let Self { port, number, .. } = self;
        let config = format!(
            "limits = {{ budget_usd = {budget:.6}, at_budget = 'ask', max_requests = 9 }}
             rule = [
                 {{ name = 'new', action = '{action}', when = {when} }},
                 {{ name = 'new-tools', action = '{action}', tool = '*', when = {when} }},
                 {{ name = 'tools', action = 'ask', tool = '*', marks = 'own' }},
                 {{ name = 'unread', action = 'allow', host = 'unread.test:{port}', internal = true, intercept = false, marks = 'own' }},
                 {{ name = 'tcp', action = 'allow', host = 'tcp.test:{port}', internal = true, protocol = 'tcp', marks = 'own' }},
                 {{ name = 'upload', action = 'allow', host = 'named.test:{port}', internal = true, when = 'request.json.n == 1', price_usd = {price}, marks = 'own' }},
                 {{ name = 'held', action = 'ask', host = 'api.test', path = '/held' }},
                 {{ name = 'rest', action = 'allow', host = ['api.test', 'api.openai.com'] }},
             ]"
        );
        let credential = format!(
            "{{ name = 'slow', env = 'SLOW_KEY', host = 'named.test:{port}', \
             secret.command = ['/bin/sh', '-c', 'echo sk-fromCommand0123456789abcdefghijklmn', '{number}'] }}"
        );
        proxy.reload(&config, if self.scene == Scene::Upload { &credential } else { "" });
    }

    async fn call(&self, state: &ProxyState, run: &Run, agent: &Agent) -> admit::Call {
        let (account, port) = (state.account_of(run), self.port);
        let http = |Call(request): Call| {
            admit::Call::http(request.map(BodyExt::boxed_unsync), None, account.clone()).unwrap()
        };
        let rpc = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "send"}});
        match self.scene {
            Scene::Upload => {
                let pieces = futures_util::stream::iter(["{\"n\"", ":1}"]).then(|piece| async move {
                    tokio::task::yield_now().await;
                    Ok(Frame::data(Bytes::from(piece)))
                });
                let upload =
                    call("PUT", &format!("https://named.test:{port}/")).bearer(&agent.env["SLOW_KEY"]);
                http(upload.body(BodyExt::boxed(StreamBody::new(pieces))))
            }
            Scene::Held => http(get("https://api.test/held")),
            Scene::Money => http(Api::Chat.hello(agent)),
            Scene::TopUp => http(Api::Responses.hello(agent)),
            Scene::SocketCall => {
                let handshake =
                    http(get("https://api.openai.com/v1/responses").bearer(&agent.env["OPENAI_API_KEY"]));
                let (service, host) = (known_service("api.openai.com").unwrap(), "api.openai.com");
                let Endpoint::Socket(route) =
                    service.endpoint(host, &http::Method::GET, "/v1/responses", true)
                else {
                    panic!("no socket")
                };
                let mut event = Api::Responses.request(false);
                event["type"] = "response.create".into();
                let content = Bytes::from(event.to_string());
                let Ok(ClientFrame::Call { call, .. }) = client_frame(&route, content.clone()) else {
                    panic!("no call")
                };
                let addresses =
                    state.settings().upstream.router.vet(&handshake.target, |_| false).await.unwrap();
                admit::Call::on_socket(handshake.head, &addresses, content, call, account).unwrap()
            }
            Scene::McpOverHttp => http(post_json("https://api.test/mcp", rpc)),
            Scene::McpStdio => admit::Call::on_stdio(
                http(post_json("http://tollgate.internal/mcp/", rpc)),
                "files".into(),
                "1".into(),
            ),
            Scene::ReplyTool => {
                let (request, tool) =
                    (http(Api::Chat.hello(agent)), ToolCall::new("send", ToolSource::Model, "", json!({})));
                admit::Call::in_reply(tool, request.head, request.target, Bytes::new(), account)
            }
            Scene::Tcp => {
                admit::Call::tcp(Target::parse(&format!("tcp.test:{port}"), true).unwrap(), account)
            }
            Scene::UnreadTls => {
                admit::Call::tls(Target::parse(&format!("unread.test:{port}"), true).unwrap(), account)
            }
        }
    }

    async fn apply(&self, proxy: &mut InProcess, run: &Run) {
        let (store, id) = (proxy.state.store.clone(), run.id.clone());
        let mark = async |name: &str| marks::add(&store, run, &[name.into()], "another call").await.unwrap();
        match self.change {
            Change::Reload(_) | Change::Reprice => self.configure(proxy, true),
            Change::Mark(_) => mark("untrusted").await,
            Change::Harmless => {
                self.configure(proxy, true);
                mark("harmless").await;
            }
            Change::Stop => {
                store
                    .write(run.lock(), move |tx| lifecycle::end(tx, &id, EndReason::Stopped, None))
                    .await
                    .unwrap();
                run.ended().await;
            }
        }
    }

    /// Why the call must be refused, if it has not left when the change comes.
    fn refusal(&self) -> Option<Reason> {
        match self.change {
            Change::Reload("ask") | Change::Mark("ask") if self.scene != Scene::UnreadTls => {
                Some(Reason::ApprovalDenied)
            }
            Change::Reload(_) | Change::Mark(_) => Some(Reason::PolicyDenied),
            Change::Stop => Some(Reason::RunEnded),
            Change::Reprice | Change::Harmless => None,
        }
    }

    /// Returns false if the call has fewer waits than that.
    async fn run(&self, proxy: &mut InProcess, wait: usize) -> bool {
        let what = format!("{:?} at wait {wait} of {:?}", self.change, self.scene);
        self.configure(proxy, false);
        let (state, (run, agent)) = (proxy.state.clone(), proxy.new_run().await);
        let mut in_flight = None;
        if matches!(self.scene, Scene::Money | Scene::SocketCall) {
            let blocker = Self { scene: Scene::Money, ..*self }.call(&state, &run, &agent).await;
            in_flight = Some(pass(&state, &run, blocker).await.unwrap());
        }
        let requests_before = proxy.count(REQUESTS, &run);
        let _world = AbortOnDropHandle::new(tokio::spawn(world(
            state.clone(),
            proxy.database(),
            run.clone(),
            in_flight,
        )));

        let mut passing = pin!(pass(&state, &run, self.call(&state, &run, &agent).await));
        let early = run_until_wait(passing.as_mut(), wait).await;
        self.apply(proxy, &run).await;

        if let Some(admitted) = early {
            let admitted =
                admitted.unwrap_or_else(|reason| panic!("{what}: refused with no change, as {reason:?}"));
            // These have gone whole. The others can stay open.
            let watch = match self.scene {
                Scene::SocketCall | Scene::McpStdio | Scene::Upload => return false,
                Scene::ReplyTool => admitted.into_watch().1,
                _ => admitted.watch(),
            };
            assert_eq!(watch.check().await.is_err(), self.refusal().is_some(), "{what}: the watcher");
            return false;
        }
        let outcome = passing.await;
        assert_eq!(outcome.as_ref().err().copied(), self.refusal(), "{what}");
        if let Ok(admitted) = outcome {
            if self.scene == Scene::Upload {
                let price = if self.change == Change::Reprice { 0.5 } else { 0.1 };
                assert_eq!(admitted.exchange().record.reserved_usd, Some(Money::from_usd(price)), "{what}");
            }
            // Going round again neither counts, asks nor reserves twice.
            let counted = proxy.count(REQUESTS, &run) - requests_before;
            assert_eq!(counted, i64::from(self.scene != Scene::ReplyTool), "{what}");
            assert!(proxy.count(QUESTIONS, &run) <= 1, "{what}");
            state.store.flush().await.unwrap();
            let reserved = admitted.exchange().record.reserved_usd.unwrap_or_default();
            assert_eq!(proxy.status(&run).await.reserved_usd, reserved, "{what}");
        }
        true
    }
}

const REQUESTS: &str = "SELECT requests FROM runs WHERE id = ?1";
const QUESTIONS: &str = "SELECT COUNT(*) FROM approvals WHERE run = ?1";

async fn pass(state: &Arc<ProxyState>, run: &Arc<Run>, call: admit::Call) -> Result<Admitted, Reason> {
    let reason = |refused: Refused| refused.note().reason;
    let candidate =
        Candidate::inspect(Exchange::open(state.clone(), run.clone()), call).await.map_err(reason)?;
    admit::admit(candidate).await.map_err(reason)
}

/// A person who says yes to all but the new rules, and a call in flight that ends once another waits for its money.
async fn world(
    state: Arc<ProxyState>,
    database: rusqlite::Connection,
    run: Arc<Run>,
    mut in_flight: Option<Admitted>,
) {
    loop {
        let pending = state.store.read(decide::pending).await.unwrap();
        for approval in pending.into_iter().filter(|approval| approval.run == run.id) {
            let is_new = approval.question.concerns.iter().any(|concern| concern.rule.starts_with("new"));
            answer(&state.store, approval.id, !is_new).await;
        }
        if in_flight.is_some()
            && database.query_row(QUEUED, [&run.id], |row| row.get::<_, i64>(0)).unwrap() > 0
        {
            in_flight = None;
        }
        breathe().await;
    }
}

/// At each wait: a reload, a mark, and one other change.
fn changes(scene: Scene, wait: usize) -> [Change; 3] {
    let seed = std::env::var("TOLLGATE_RACE_SEED").unwrap_or_default();
    let dice = hash([format!("{seed} {scene:?} {wait}").as_bytes()]).map(usize::from);
    let action = |die: usize| ["deny", "ask"][die % 2];
    let others = [Change::Stop, Change::Harmless, Change::Reprice];
    let other = others[dice[2] % if scene == Scene::Upload { 3 } else { 2 }];
    [Change::Reload(action(dice[0])), Change::Mark(action(dice[1])), other]
}

async fn change_something_at_every_wait(scene: Scene) {
    let origin = Origin::new(Transport::Tls, bill_the_limit).await;
    let mut proxy = InProcess::start("", &origin).await;
    for name in ["named.test", "unread.test", "tcp.test"] {
        proxy.files.dns.answer(name, &["127.0.0.1"]);
    }
    let mut number = 0;
    for wait in 0.. {
        let mut has_this_wait = false;
        for change in changes(scene, wait) {
            number += 1;
            has_this_wait |= Trial { scene, change, port: origin.port(), number }.run(&mut proxy, wait).await;
        }
        if !has_this_wait {
            assert!(wait >= 3, "{scene:?} waited only {wait} times");
            println!("{scene:?}: {wait} waits");
            break;
        }
    }
    assert!(origin.model_calls().is_empty(), "admitting sends nothing but a count of tokens");
}

macro_rules! scenes {
    ($($test:ident: $scene:ident,)*) => {$(
        #[tokio::test]
        async fn $test() {
            change_something_at_every_wait(Scene::$scene).await;
        }
    )*};
}

scenes! {
    an_upload: Upload,
    a_held_request: Held,
    a_model_call_that_waits_for_money: Money,
    a_model_call_that_waits_for_a_top_up: TopUp,
    a_call_on_a_websocket: SocketCall,
    an_mcp_call_over_http: McpOverHttp,
    an_mcp_call_on_stdio: McpStdio,
    a_tool_call_in_a_reply: ReplyTool,
    an_unread_connection: UnreadTls,
    a_tcp_connection: Tcp,
}
