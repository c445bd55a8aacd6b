//! A proxy on a paused clock, and pause points.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::time::Duration;

use tokio::net::TcpListener;
use tollgate::approval::{Answer, Approval, Decider, Scope, decide};
use tollgate::base::target::Target;
use tollgate::config::Options;
use tollgate::credential::keyring::Keyring;
use tollgate::credential::stand_in;
use tollgate::proxy::inbound::listener;
use tollgate::proxy::state::{ProxyState, Setup};
use tollgate::run::create::{NewRun, create};
use tollgate::run::status::{self, RunStatus};
use tollgate::run::{Run, variables};
use tollgate::store::Store;

use crate::support::{Agent, OPENAI_KEY, Origin, TEST_PRICE, Tollgate, Trust};

/// In real time. After this the clock runs on by itself, so that a test that hangs meets a timeout.
const HANG: Duration = Duration::from_secs(600);

/// `api.test` and `api.openai.com` lead to the origin, and the run has a stand-in for the latter.
pub struct InProcess {
    pub state: Arc<ProxyState>,
    pub files: Tollgate,
    options: Options,
    _holds_the_clock: mpsc::Sender<()>,
}

impl InProcess {
    /// From here on, time passes only through [`Self::skip`].
    pub async fn start(config: &str, origin: &Origin) -> Self {
        // Tokio moves a paused clock whenever it is idle, as it is while the store's thread works, unless a
        // blocking task is running.
        let (_holds_the_clock, released) = mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || released.recv_timeout(HANG));
        tokio::time::pause();

        let mut files =
            Tollgate::on_sqlite(config).route("api.test:443", origin).route("api.openai.com:443", origin);
        std::fs::write(files.path("openai.key"), OPENAI_KEY).unwrap();
        files.always(TEST_PRICE);
        files.configure(&with_credentials(config, ""));
        let options = Options { path: Some(files.path("tollgate.toml")), ..Options::default() };
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = socket.local_addr().unwrap();
        let setup = Setup {
            config: options.load().unwrap(),
            store: Store::open(&files.path("state"), None).unwrap(),
            keyring: Keyring::new(options.env.clone()),
            address: Target::parse(&address.to_string(), false).unwrap(),
            listeners: vec![address],
            attached: false,
            is_watched: true,
        };
        let state = ProxyState::open(setup).await.unwrap();
        listener::start(&state, socket);
        Self { state, files, options, _holds_the_clock }
    }

    /// Returns with the new config in force. `credential` is one more entry of that list, or empty.
    pub fn reload(&mut self, config: &str, credential: &str) {
        self.files.configure(&with_credentials(config, credential));
        self.state.reconfigure(self.options.load().unwrap()).unwrap();
    }

    pub async fn new_run(&self) -> (Arc<Run>, Agent) {
        let (state, settings) = (&self.state, self.state.settings());
        let profile = settings.config.profile("default").unwrap();
        let stand_ins = stand_in::for_profile(profile, &state.keyring);
        let new = NewRun { stand_ins, ..NewRun::under(profile, "test".into(), None) };
        let made = state.store.write(new.lock(), move |tx| create(tx, new)).await.unwrap().unwrap();
        let agent = Agent {
            env: variables::of_run(&made, profile, &state.address),
            proxy: state.address.authority().parse().unwrap(),
            login: format!("{}:{}", made.id, made.keys.token),
            trust: Trust::pem(&state.authority.certificate()),
        };
        (state.runs.identify(&made.keys.token).await.unwrap().unwrap(), agent)
    }

    /// Lets time pass, a second at a time so that sockets are served in between. The wall clock cannot be moved, so
    /// the expiry of approvals is moved instead.
    pub async fn skip(&self, seconds: u64) {
        for _ in 0..seconds {
            tokio::time::advance(Duration::from_secs(1)).await;
            self.database().execute("UPDATE approvals SET expires_at = expires_at - 1000", []).unwrap();
            self.state.store.flush().await.unwrap();
        }
    }

    /// Polls in real time.
    pub async fn until<T>(&self, what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
        let began = std::time::Instant::now();
        loop {
            if let Some(found) = probe().await {
                return found;
            }
            assert!(began.elapsed() < crate::support::PATIENCE, "gave up waiting for {what}");
            breathe().await;
        }
    }

    pub async fn pending_approval(&self) -> Approval {
        self.until("a question", async || self.state.store.read(decide::pending).await.unwrap().pop()).await
    }

    /// The number that a query about one run returns.
    pub fn count(&self, sql: &str, run: &Run) -> i64 {
        self.database().query_row(sql, [&run.id], |row| row.get(0)).unwrap()
    }

    pub fn database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.files.path("state/tollgate.db")).unwrap()
    }

    pub async fn status(&self, run: &Run) -> RunStatus {
        let id = run.id.clone();
        self.state.store.read(move |tx| status::show(tx, &id)).await.unwrap().unwrap()
    }
}

fn with_credentials(config: &str, credential: &str) -> String {
    let openai =
        "{ name = 'openai', env = 'OPENAI_API_KEY', host = 'api.openai.com', secret.file = 'openai.key' }";
    format!("credential = [{openai}, {credential}]\n{config}")
}

/// Between two looks at something that gives no signal.
pub async fn breathe() {
    tokio::task::spawn_blocking(|| std::thread::sleep(Duration::from_millis(1))).await.unwrap();
}

pub async fn answer(store: &Store, id: String, is_yes: bool) {
    let answer = if is_yes { Answer::Approve { scope: Scope::Once } } else { Answer::Deny { reason: None } };
    let decider = Decider { by: "test".into(), via: "cli".into() };
    drop(decide::decide(store, &id, answer, decider, None).await.unwrap());
}

pub const QUEUED: &str = "SELECT COUNT(*) FROM spend_queue WHERE run = ?1";

/// A pause point. Runs `work` until it begins its wait number `wait`, counted from 0, and leaves it there. Returns its
/// result if it has fewer waits than that. The code under test needs no hooks, so no wait can be missed.
pub async fn run_until_wait<F: Future>(mut work: Pin<&mut F>, mut wait: usize) -> Option<F::Output> {
    let polling = std::future::poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending if wait == 0 => Poll::Ready(None),
        Poll::Pending => {
            wait -= 1;
            Poll::Pending
        }
    });
    polling.await
}
