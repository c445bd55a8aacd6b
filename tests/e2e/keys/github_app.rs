use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::signer::{KEY, Signer};
use super::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const NARROW: &str = "repositories = 'acme/site'\npermissions = { contents = 'read' }";

struct Token {
    text: String,
    repositories: Value,
    permissions: Value,
    expiry: SystemTime,
    is_revoked: bool,
}

/// GitHub with app 7, which is installed on all of `acme` and may write contents.
struct Github {
    origin: Origin,
    tokens: Arc<Mutex<Vec<Token>>>,
}

impl Github {
    async fn with_tokens_for(life: Duration) -> Self {
        let tokens = Arc::<Mutex<Vec<Token>>>::default();
        let shared = tokens.clone();
        let origin = Origin::new(Transport::Tls, move |seen| {
            let (status, body) = answer(&mut shared.lock().unwrap(), &seen, life);
            std::future::ready(respond(status, &[("www-authenticate", "Basic realm=\"GitHub\"")], full(body)))
        });
        Self { origin: origin.await, tokens }
    }

    async fn start() -> Self {
        Self::with_tokens_for(Duration::from_secs(3600)).await
    }

    fn tollgate(&self, key: &Signer, narrowing: &str) -> Tollgate {
        let tollgate = Tollgate::new(&config(narrowing));
        std::fs::write(tollgate.path("app.pem"), key.pkcs1()).unwrap();
        tollgate.route("api.github.com:443", &self.origin).route("github.com:443", &self.origin)
    }

    fn revoked(&self) -> Vec<bool> {
        self.tokens.lock().unwrap().iter().map(|token| token.is_revoked).collect()
    }
}

fn config(narrowing: &str) -> String {
    format!(
        "rule = [{{ action = 'allow', host = ['github.com', 'api.github.com'] }}]
         [[credential]]
         name = 'github'
         env = 'GH_TOKEN'
         host = ['github.com', 'api.github.com']
         [credential.secret.github_app]
         app_id = 7
         private_key.file = 'app.pem'
         {narrowing}"
    )
}

fn answer(tokens: &mut Vec<Token>, seen: &Seen, life: Duration) -> (u16, String) {
    let error = |status, message: &str| (status, json!({ "message": message }).to_string());
    let path: Vec<_> = seen.target.split('?').next().unwrap().split('/').skip(1).collect();
    let is_app = KEY.verify(bearer_of(seen), 600).is_some_and(|claims| claims["iss"] == 7);
    let presented = tokens.iter().position(|token| {
        let as_git = basic(&format!("x-access-token:{}", token.text));
        (bearer_of(seen) == token.text || seen.header("authorization") == Some(&as_git))
            && !token.is_revoked
            && token.expiry > SystemTime::now()
    });
    let covers = |token: &Token, name: &str| {
        token.repositories.as_array().is_none_or(|all| all.contains(&name.into()))
    };
    match (seen.method.as_str(), &path[..], presented) {
        ("GET", ["repos", "acme", _, "installation"], _) if is_app => (200, json!({ "id": 42 }).to_string()),
        (_, ["repos", .., "installation"], _) if is_app => error(404, "Not Found"),
        ("POST", ["app", "installations", "42", "access_tokens"], _) if is_app => {
            let (repositories, permissions) =
                (seen.json()["repositories"].take(), seen.json()["permissions"].take());
            if permissions.as_object().is_some_and(|asked| asked.keys().any(|name| name != "contents")) {
                return error(422, "The permissions requested are not granted to this installation.");
            }
            let (text, expiry) =
                (format!("ghs_installationToken{:020}", tokens.len()), SystemTime::now() + life);
            let reply =
                json!({ "token": text, "expires_at": humantime::format_rfc3339_seconds(expiry).to_string() });
            tokens.push(Token { text, repositories, permissions, expiry, is_revoked: false });
            (201, reply.to_string())
        }
        (.., None) => error(401, &format!("Bad credentials: {}", bearer_of(seen))),
        ("DELETE", ["installation", "token"], Some(index)) => {
            tokens[index].is_revoked = true;
            (204, String::new())
        }
        (_, ["repos", "acme", name] | ["acme", name, ..], Some(index)) if !covers(&tokens[index], name) => {
            error(404, "Not Found")
        }
        ("GET", ["acme", _, "info", "refs"], _) => (200, format!("{COMMIT}\trefs/heads/main\n")),
        ("GET", ["acme", _, "HEAD"], _) => (200, "ref: refs/heads/main\n".into()),
        (method, _, Some(index)) if method != "GET" && tokens[index].permissions["contents"] == "read" => {
            error(403, "Resource not accessible by integration")
        }
        (.., Some(index)) => (200, tokens[index].text.clone()),
    }
}

fn about(agent: &Agent, method: &str, repository: &str) -> Call {
    call(method, &format!("https://api.github.com/repos/acme/{repository}")).bearer(&agent.env["GH_TOKEN"])
}

#[tokio::test]
async fn a_token_is_narrowed_and_minted_once_for_a_run() {
    let github = Github::start().await;
    let gate = github.tollgate(&KEY, NARROW).start().await;
    let agent = &gate.agent;

    for call in Vec::from_iter((0..20).map(|_| agent.spawn(about(agent, "GET", "site")))) {
        assert_lacks(call.await.unwrap().assert_ok().text(), "installationToken");
    }

    assert_eq!(agent.send(about(agent, "GET", "payroll")).await.status, 404);
    assert_eq!(agent.send(about(agent, "PATCH", "site")).await.status, 403);
    assert_eq!(github.revoked(), [false]);
}

#[tokio::test]
async fn each_run_has_its_own_until_it_or_the_server_ends() {
    let github = Github::start().await;
    let mut gate = github.tollgate(&KEY, NARROW).start().await;
    let (_, other) = gate.create_run(&gate.server, &[]).await;
    for agent in [&gate.agent, &other] {
        agent.send(about(agent, "GET", "site")).await.assert_ok();
    }

    gate.cli(&["runs", "stop", &gate.run]).await.assert_success();
    until("the revocation", || github.revoked() == [true, false]).await;

    gate.restart(Signal::TERM).await;
    other.via(&gate.server).send(about(&other, "GET", "site")).await.assert_ok();
    assert_eq!(github.revoked(), [true, true, false]);
}

#[tokio::test]
async fn an_expired_token_is_not_sent() {
    let github = Github::with_tokens_for(Duration::from_secs(2)).await;
    let gate = github.tollgate(&KEY, NARROW).start().await;
    gate.agent.send(about(&gate.agent, "GET", "site")).await;

    tokio::time::sleep(Duration::from_secs(2)).await;
    gate.agent.send(about(&gate.agent, "GET", "site")).await;

    assert_eq!(bearer_of(&github.origin.requests().pop().unwrap()), github.tokens.lock().unwrap()[1].text);
}

#[tokio::test]
#[ignore = "needs git"]
async fn git_uses_it_and_run_revokes_it_on_the_way_out() {
    let github = Github::start().await;
    let script = "git ls-remote https://x-access-token:$GH_TOKEN@github.com/acme/site";

    let finished = github.tollgate(&KEY, NARROW).run(&[], script).finish().await.assert_success();

    assert_contains(finished.stdout, COMMIT);
    assert_eq!(github.revoked(), [true]);
}

#[tokio::test]
async fn what_github_refuses_is_reported_without_the_jwt() {
    let (github, stranger) = (Github::start().await, Signer::new());
    for (key, narrowing, cause) in [
        (&stranger, NARROW.to_owned(), "status 401"),
        (&*KEY, NARROW.replace("acme", "other"), "installation on other/site"),
        (&*KEY, NARROW.replace("contents", "issues"), "not granted"),
    ] {
        let gate = github.tollgate(key, &narrowing).start().await;
        let reply = gate.agent.send(about(&gate.agent, "GET", "site")).await;
        let message = reply.assert_refused(503, "unavailable").message();
        assert_contains(&message, "the credential \"github\"");
        assert_contains(&message, cause);
        assert_lacks(&message, "eyJ");
    }
    assert!(!github.origin.targets().contains(&"/repos/acme/site".to_owned()));
}

#[tokio::test]
async fn a_token_for_everything_cannot_be_asked_for() {
    for (narrowing, message) in [
        (NARROW.replace("'acme/site'", "[]"), "`repositories` must list"),
        (NARROW.replace("'acme/site'", "'acme/*'"), "`repositories` must list"),
        (NARROW.replace("'acme/site'", "['acme/site', 'other/site']"), "one owner's"),
        (NARROW.replace("contents = 'read'", ""), "`permissions` must name"),
    ] {
        Tollgate::new(&config(&narrowing)).cli(&["check"]).await.assert_failure(&[message]);
    }
}
