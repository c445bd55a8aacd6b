//! Making, using and ending tokens.

use super::*;

#[tokio::test]
async fn a_token_is_shown_once_and_revoking_it_ends_its_sessions_and_links() {
    let (gate, admin) = start("", &Origin::ok().await).await;
    let printed = gate.cli(&["tokens", "create", "board", "--role", "viewer"]).await.assert_success();
    let board = Admin { token: printed.stdout.trim().to_owned(), ..admin.clone() };
    let code = async || {
        let link = laptop(&board).cli(&["console"]).await.assert_success().stdout;
        json!({"code": link.trim().split_once("#code=").unwrap().1})
    };
    let (session, unused) = (Session::from(sign_in(&admin, code().await).await), code().await);
    assert_eq!((&session.about["user"], &session.about["roles"]), (&json!("board"), &json!(["viewer"])));
    session.get(&admin, "/v1/runs").await.assert_ok();
    let listed = laptop(&admin).json(&["tokens", "list"]).await;
    let id = listed[0]["id"].as_str().unwrap();

    assert_eq!(gate.cli(&["tokens", "revoke", id]).await.stdout, format!("{id}: revoked\n"));

    assert_problem(session.get(&admin, "/v1/runs").await, 401, "revoked");
    assert_problem(sign_in(&admin, unused).await, 401, "revoked");
    laptop(&board).cli(&["runs", "list"]).await.assert_failure(&[id, "revoked"]);
    laptop(&admin).json(&["tokens", "revoke", id]).await;
    let mut records = gate.audit().await;
    records.retain(|record| record["approver"].is_string());
    assert_eq!(column(&json!(records), "kind"), ["token_created", "token_revoked"]);
    assert_lacks(format!("{listed}{}{}", json!(records), gate.stored_text()), &board.token);
    gate.assert_audit_verifies().await;
}

#[tokio::test]
async fn a_token_expires() {
    let (gate, admin) = start("", &Origin::ok().await).await;
    let made = gate.json(&["tokens", "create", "brief", "--role", "admin", "--ttl", "1ms"]).await;
    let brief = Admin { token: made["token"].as_str().unwrap().to_owned(), ..admin };
    assert_problem(brief.get("/v1/runs").await, 401, "expired");
    assert_contains(gate.cli(&["tokens", "list"]).await.stdout, "expired");
}

#[tokio::test]
async fn guesses_are_slowed_and_lock_out_no_made_token() {
    let (_gate, admin) = start("", &Origin::ok().await).await;
    let ci = admin.with_token("ci", "viewer").await;
    let guess = Admin { token: format!("{}x", ci.token), ..admin };
    for _ in 0..20 {
        assert_eq!(guess.get("/v1/runs").await.status, 401);
    }
    assert_eq!(guess.get("/v1/runs").await.status, 429);
    ci.get("/v1/runs").await.assert_ok();
}

#[tokio::test]
async fn a_token_that_would_not_do_what_was_meant_is_not_made() {
    let tollgate = Tollgate::new("[profile.coding]");
    for (flags, named) in [
        (&["ci", "--role", "launcher"][..], "at least one profile"),
        (&["ci", "--role", "launcher", "--profile", "codng"], "coding"),
        (&["ci", "--role", "admin", "--profile", "coding"], "only a launcher"),
        (&["ci", "--role", "admin", "--max-budget", "1"], "only a launcher"),
        (&["c\u{202e}i", "--role", "admin"], "visible text"),
    ] {
        tollgate.cli(&[&["tokens", "create"], flags].concat()).await.assert_failure(&[named]);
    }
    assert_eq!(tollgate.json(&["tokens", "list"]).await, json!([]));
    tollgate.cli(&["tokens", "revoke", "nope"]).await.assert_failure(&["no token"]);
    let inside = tollgate.env("TOLLGATE_RUN", "run_1");
    inside.cli(&["tokens", "create", "me", "--role", "admin"]).await.assert_failure(&["inside a run"]);
}
