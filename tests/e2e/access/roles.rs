//! Every route of the document, tried by every role.

use super::*;

const ROLES: [&str; 4] = ["admin", "approver", "launcher", "viewer"];

/// Written apart from the product's table, so that a route is opened to a role only by changing both.
fn allowed(operation: &str) -> &'static [&'static str] {
    match operation {
        "showSignIn" | "signIn" | "beginOidc" => &[],
        "listRuns" | "showRun" | "showSpend" | "listHeld" | "listApprovals" | "showApproval"
        | "listGrants" | "listRecords" | "showCa" | "showDocument" | "createSignInLink" | "signOut"
        | "explain" => &ROLES,
        "showCaller" | "reportSpend" | "listBudgets" | "listBudgetWarnings" => &ROLES,
        "listTools" | "verifyAudit" => &["admin", "approver", "viewer"],
        "decideApproval" | "revokeGrant" => &["admin", "approver", "launcher"],
        "createRun" | "stopRun" => &["admin", "launcher"],
        "showAccount" | "showAccountSummary" => &ROLES,
        "recordFiles" => &["admin", "launcher"],
        "eraseArguments" | "offboard" => &["admin"],
        "createOwnToken" => &["launcher"],
        "topUpRun" | "extendRun" | "trustTools" | "listTokens" | "createToken" | "revokeToken" => &["admin"],
        new => panic!("say here which roles may call {new}"),
    }
}

#[tokio::test]
async fn every_route_is_refused_to_each_role_that_should_not_have_it() {
    let (_gate, admin) = start("", &Origin::ok().await).await;
    let document = admin.get("/v1/openapi.json").await.json();
    for role in ROLES {
        let caller = admin.with_token(role, role).await;
        for (path, methods) in document["paths"].as_object().unwrap() {
            for (method, operation) in methods.as_object().unwrap() {
                let allowed = allowed(operation["operationId"].as_str().unwrap());
                assert_eq!(operation["x-roles"], json!(allowed), "{method} {path}");
                if allowed.is_empty() {
                    continue;
                }
                let request = || call(&method.to_uppercase(), &admin.url(&path.replace("{id}", "none")));
                let session = Session::from(sign_in(&admin, json!({"token": caller.token})).await);
                for reply in
                    [admin.send(request().bearer(&caller.token)).await, session.send(&admin, request()).await]
                {
                    let is_refused = reply.status == 403 && reply.text().contains("needs the role");
                    assert_ne!(reply.status, 401, "{role}: {method} {path}");
                    assert_eq!(
                        is_refused,
                        !allowed.contains(&role),
                        "{role}: {method} {path}: {}",
                        reply.text()
                    );
                }
            }
        }
    }
}

#[tokio::test]
async fn the_record_names_the_token_and_not_what_the_request_claims() {
    let (gate, admin) = start(ASK_TO_DELETE, &Origin::ok().await).await;
    let (ci, kim) =
        (admin.with_token("ci", "launcher").await, admin.with_token("Kim@Example.com", "approver").await);
    let (run, agent) = laptop(&ci).create_run(&gate.server, &[]).await;
    let held = delete(&agent, "/");
    let id = gate.pending_approval().await;

    assert_problem(approve(&ci, &id, "once").await, 403, "ci has launcher");
    let approved = laptop(&kim).cli(&["approvals", "approve", &id]).await.assert_success();

    assert_eq!(approved.stdout, format!("{id}: approved by kim@example.com (cli)\n"));
    held.await.unwrap().assert_ok();
    assert_eq!(laptop(&ci).json(&["runs", "stop", &run]).await["owner"], "ci");
    assert_lacks(json!(gate.audit().await).to_string(), "claimed");
}
