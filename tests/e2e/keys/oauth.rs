use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::signer::{KEY, Signer};
use super::*;

const CLIENT_SECRET: &str = "client/secret+0123456789";
const FIRST_REFRESH: &str = "refresh-token-number-0";
const CLIENT: &str = "token_url = 'https://auth.test/token', client_id = 'agents', \
                      scopes = ['read', 'list'], resource = 'https://api.test/'";

/// An authorisation server that rotates refresh tokens and revokes them all on a replay, and its API.
#[derive(Default)]
struct Issuer {
    life: u64,
    /// Of each token, so that others come and wait.
    delay: Duration,
    /// When each access token expires.
    issued: Vec<Instant>,
    rotations: usize,
    saw_replay: bool,
}

impl Issuer {
    fn token(&mut self, seen: &Seen) -> Result<Value, &'static str> {
        let form: BTreeMap<_, _> = form_urlencoded::parse(&seen.body).into_owned().collect();
        let field = |name: &str| form.get(name).map_or("", String::as_str);
        let check = |holds: bool, error| holds.then_some(()).ok_or(error);
        let mut reply = json!({ "token_type": "Bearer", "expires_in": self.life });
        match field("grant_type") {
            "urn:ietf:params:oauth:grant-type:jwt-bearer" => {
                let claims = KEY.verify(field("assertion"), 3600).ok_or("invalid_grant")?;
                check(
                    claims["iss"] == "bot@acme.test" && claims["aud"] == "https://auth.test/token",
                    "invalid_grant",
                )?;
                check(claims["scope"] == "https://www.googleapis.com/auth/cloud-platform", "invalid_scope")?;
            }
            _ if field("scope") != "read list" => return Err("invalid_scope"),
            _ if field("resource") != "https://api.test/" => return Err("invalid_target"),
            "client_credentials" => {
                let by_header =
                    seen.header("authorization") == Some(&basic("agents:client%2Fsecret%2B0123456789"));
                let by_form = (field("client_id"), field("client_secret")) == ("agents", CLIENT_SECRET);
                check(by_header != by_form, "invalid_client")?;
            }
            "refresh_token" => {
                check(field("client_id") == "agents", "invalid_client")?;
                self.saw_replay |=
                    field("refresh_token") != format!("refresh-token-number-{}", self.rotations);
                check(!self.saw_replay, "invalid_grant")?;
                self.rotations += 1;
                reply["refresh_token"] = format!("refresh-token-number-{}", self.rotations).into();
            }
            _ => return Err("unsupported_grant_type"),
        }
        reply["access_token"] = format!("access-token-number-{}", self.issued.len()).into();
        self.issued.push(Instant::now() + Duration::from_secs(self.life));
        Ok(reply)
    }

    fn accepts(&self, seen: &Seen) -> bool {
        let number =
            bearer_of(seen).strip_prefix("access-token-number-").and_then(|number| number.parse().ok());
        number
            .and_then(|number: usize| self.issued.get(number))
            .is_some_and(|expiry| *expiry > Instant::now())
    }
}

struct Service {
    issuer: Arc<Mutex<Issuer>>,
    auth: Origin,
    api: Origin,
}

impl Service {
    async fn with_tokens_for(life: u64) -> Self {
        let issuer =
            Arc::new(Mutex::new(Issuer { life, delay: Duration::from_millis(300), ..Issuer::default() }));
        let (at_auth, at_api) = (issuer.clone(), issuer.clone());
        let auth = Origin::new(Transport::Tls, move |seen| {
            let outcome = at_auth.lock().unwrap().token(&seen);
            let delay = at_auth.lock().unwrap().delay;
            async move {
                tokio::time::sleep(delay).await;
                let echo =
                    |error| json!({ "error": error, "error_description": format!("{seen:?}") }).to_string();
                outcome
                    .map_or_else(|error| respond(400, &[], full(echo(error))), |reply| ok(reply.to_string()))
            }
        });
        let api = Origin::new(Transport::Tls, move |seen| {
            let status = if at_api.lock().unwrap().accepts(&seen) { 200 } else { 401 };
            std::future::ready(respond(status, &[], full(bearer_of(&seen).to_owned())))
        });
        Self { issuer, auth: auth.await, api: api.await }
    }

    fn tollgate(&self, oauth: &str) -> Tollgate {
        with_source(&format!("secret.oauth = {{ {oauth} }}"), &self.api)
            .route("auth.test:443", &self.auth)
            .env("CLIENT", CLIENT_SECRET)
            .env("REFRESH", FIRST_REFRESH)
    }

    fn revoke_access_tokens(&self) {
        self.issuer.lock().unwrap().issued.fill(Instant::now());
    }
}

#[tokio::test]
async fn a_clients_token_is_fetched_once_however_many_calls_wait() {
    for (auth, has_header) in [("", true), (", client_auth = 'post'", false)] {
        let service = Service::with_tokens_for(3600).await;
        let gate = service.tollgate(&format!("{CLIENT}, client_secret.env = 'CLIENT'{auth}")).start().await;
        assert_eq!(service.auth.connections(), 0);

        burst(&gate.agent).await;

        assert_eq!(service.auth.only_request().header("authorization").is_some(), has_header);
        assert_lacks(call_api(&gate.agent).await.assert_ok().text(), "access-token");
    }
}

#[tokio::test]
async fn a_token_is_replaced_when_its_time_is_up() {
    let service = Service::with_tokens_for(2).await;
    let gate = service.tollgate(&format!("{CLIENT}, client_secret.env = 'CLIENT'")).start().await;
    call_api(&gate.agent).await;
    service.issuer.lock().unwrap().life = 3600;

    tokio::time::sleep(Duration::from_secs(2)).await;

    assert_eq!(key_sent(&gate.agent, &service.api).await, "access-token-number-1");
}

#[tokio::test]
async fn a_token_that_is_turned_down_is_replaced_but_not_at_the_agents_will() {
    let service = Service::with_tokens_for(3600).await;
    let gate = service.tollgate(&format!("{CLIENT}, refresh_token.env = 'REFRESH'")).start().await;
    call_api(&gate.agent).await.assert_ok();

    service.revoke_access_tokens();
    assert_eq!(call_api(&gate.agent).await.status, 401);
    assert_eq!(key_sent(&gate.agent, &service.api).await, "access-token-number-1");

    service.revoke_access_tokens();
    for _ in 0..3 {
        assert_eq!(call_api(&gate.agent).await.status, 401);
    }
    assert_eq!(service.auth.requests().len(), 2);
}

#[tokio::test]
async fn processes_share_a_rotating_refresh_token_and_it_outlives_them() {
    let service = Service::with_tokens_for(3600).await;
    let mut gate = service.tollgate(&format!("{CLIENT}, refresh_token.env = 'REFRESH'")).start().await;
    let second = gate.serve().await;
    let at_second = gate.agent.via(&second);

    tokio::join!(burst(&gate.agent), burst(&at_second));
    assert_eq!(service.auth.requests().len(), 1);

    gate.restart(Signal::KILL).await;
    service.revoke_access_tokens();
    assert_eq!(call_api(&gate.agent).await.status, 401);
    assert_eq!(key_sent(&gate.agent, &service.api).await, "access-token-number-1");
    assert_eq!(service.issuer.lock().unwrap().rotations, 2);
    assert_lacks(gate.stored_text(), "-token-number-");
}

#[tokio::test]
async fn a_rotation_under_way_is_saved_before_run_exits() {
    let (service, plain) = (Service::with_tokens_for(3600).await, Origin::ok_over(Transport::Plain).await);
    service.issuer.lock().unwrap().delay = Duration::from_secs(3);
    let lines = format!("query = 'key'\nsecret.oauth = {{ {CLIENT}, refresh_token.env = 'REFRESH' }}");
    let tollgate =
        with_source(&lines, &plain).route("auth.test:443", &service.auth).env("REFRESH", FIRST_REFRESH);
    let script = "request GET http://api.test/?key=$API_TOKEN & wait";
    let mut run = tollgate.run(&[], script);
    until("the refresh", || !service.auth.requests().is_empty()).await;

    run.signal(Signal::TERM);
    run.finish().await;

    tollgate.run(&[], script).finish().await.assert_success();
    assert_eq!(plain.targets().last().unwrap(), "/?key=access-token-number-0");
    assert_eq!(service.auth.requests().len(), 1);
}

#[tokio::test]
async fn a_service_account_signs_for_its_token() {
    let service = Service::with_tokens_for(3600).await;
    let start = async |key: &Signer| {
        let tollgate = service.tollgate("service_account.file = 'account.json'");
        let file = json!({
            "type": "service_account", "client_email": "bot@acme.test", "private_key_id": "1",
            "private_key": key.pkcs8(), "token_uri": "https://auth.test/token",
        });
        std::fs::write(tollgate.path("account.json"), format!("{file:#}")).unwrap();
        tollgate.start().await
    };

    assert_eq!(key_sent(&start(&KEY).await.agent, &service.api).await, "access-token-number-0");
    assert_unavailable(&start(&Signer::new()).await, "status 400 (invalid_grant)", "eyJ0eXAi").await;
}

#[tokio::test]
async fn a_refusal_by_the_server_is_reported_without_what_it_quotes() {
    let service = Service::with_tokens_for(3600).await;
    let oauth =
        format!("{}, client_secret.env = 'CLIENT', client_auth = 'post'", CLIENT.replace("list", "admin"));

    assert_unavailable(&service.tollgate(&oauth).start().await, "invalid_scope", "0123456789").await;

    assert_eq!(service.api.connections(), 0);
}

#[tokio::test]
async fn a_grant_that_lacks_a_part_is_a_config_error() {
    let tollgate = Tollgate::new(&config_with(&format!("secret.oauth = {{ {CLIENT} }}")));
    tollgate.cli(&["check"]).await.assert_failure(&["`client_secret`, a `refresh_token` or both"]);
}
