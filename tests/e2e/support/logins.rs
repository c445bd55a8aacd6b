//! The subscription logins of Claude Code and Codex CLI, and the server that refreshes them.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use super::*;

/// In every real token of a login.
pub const LOGIN_MARK: &str = "realLoginToken0123456789";
/// In the year 2100.
const FAR_OFF: u64 = 4_102_444_800;

#[derive(Clone, Copy, PartialEq)]
pub enum Login {
    Claude,
    Codex,
}

fn jwt(claims: Value) -> String {
    let part = |json: Value| BASE64_URL_SAFE_NO_PAD.encode(json.to_string());
    format!("{}.{}.{LOGIN_MARK}", part(json!({ "alg": "RS256" })), part(claims))
}

impl Login {
    pub fn name(self) -> &'static str {
        if self == Self::Claude { "claude-code" } else { "codex" }
    }

    pub fn file(self, tollgate: &Tollgate) -> PathBuf {
        tollgate.path(if self == Self::Claude {
            "home/.claude/.credentials.json"
        } else {
            "home/.codex/auth.json"
        })
    }

    pub fn read(self, tollgate: &Tollgate) -> Value {
        serde_json::from_slice(&std::fs::read(self.file(tollgate)).unwrap()).unwrap()
    }

    /// The one after `refreshes` refreshes. The first has expired.
    pub fn access_token(self, refreshes: usize) -> String {
        match self {
            Self::Claude => format!("sk-ant-oat01-{LOGIN_MARK}-{refreshes}"),
            Self::Codex => {
                jwt(json!({ "exp": if refreshes == 0 { 1 } else { FAR_OFF }, "number": refreshes }))
            }
        }
    }

    pub fn refresh_token(refreshes: usize) -> String {
        format!("refresh-{LOGIN_MARK}-{refreshes}")
    }

    pub fn write(self, tollgate: &Tollgate, refreshes: usize) {
        self.write_on_plan(tollgate, refreshes, "plus");
    }

    /// `plan` is Codex's.
    pub fn write_on_plan(self, tollgate: &Tollgate, refreshes: usize, plan: &str) {
        let (access, refresh) = (self.access_token(refreshes), Self::refresh_token(refreshes));
        let account =
            json!({ "chatgpt_plan_type": plan, "chatgpt_account_id": "acme", "chatgpt_user_id": "ada" });
        let content = match self {
            Self::Claude => json!({
                "claudeAiOauth": {
                    "accessToken": access, "refreshToken": refresh,
                    "expiresAt": if refreshes == 0 { 1 } else { FAR_OFF * 1000 },
                    "scopes": ["user:inference", "user:profile"], "subscriptionType": "max",
                },
                "mcpOAuth": { "tracker": { "accessToken": format!("other-{LOGIN_MARK}") } },
            }),
            Self::Codex => json!({
                "auth_mode": "chatgpt", "OPENAI_API_KEY": null,
                "tokens": {
                    "id_token": jwt(json!({ "email": "ada@acme.test", "https://api.openai.com/auth": account })),
                    "access_token": access, "refresh_token": refresh, "account_id": "acme",
                },
                "last_refresh": humantime::format_rfc3339(SystemTime::now()).to_string(),
            }),
        };
        std::fs::create_dir_all(self.file(tollgate).with_file_name("")).unwrap();
        std::fs::write(self.file(tollgate), content.to_string()).unwrap();
    }

    /// Signs in with a token that has expired. The server that it returns takes each refresh token once.
    pub async fn expired(self, tollgate: Tollgate) -> (Tollgate, Origin) {
        let (host, path, client) = match self {
            Self::Claude => {
                ("platform.claude.com:443", "/v1/oauth/token", "9d1c250a-e61b-44d9-88ed-5944d1962f5e")
            }
            Self::Codex => ("auth.openai.com:443", "/oauth/token", "app_EMoamEEZ73f0CkXaXp7hrann"),
        };
        let refreshes = Arc::new(AtomicUsize::new(0));
        let server = Origin::new(Transport::Tls, move |seen: Seen| {
            let refreshes = refreshes.clone();
            async move {
                let token = Self::refresh_token(refreshes.load(Ordering::SeqCst));
                let expected =
                    json!({ "grant_type": "refresh_token", "refresh_token": token, "client_id": client });
                if seen.target != path || seen.json() != expected {
                    return respond(400, &[], full(r#"{"error": "invalid_grant"}"#));
                }
                let count = refreshes.fetch_add(1, Ordering::SeqCst) + 1;
                tokio::time::sleep(Duration::from_millis(300)).await;
                let (access, refresh) = (self.access_token(count), Self::refresh_token(count));
                ok(json!({ "access_token": access, "refresh_token": refresh, "expires_in": 28800 })
                    .to_string())
            }
        });
        let server = server.await;
        self.write(&tollgate, 0);
        (tollgate.route(host, &server), server)
    }
}
