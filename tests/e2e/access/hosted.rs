//! The claims that hosted OpenID providers really send.

use super::oidc::{ISSUER, config, signed_in, with_fake};
use super::*;

async fn assert_known_as(admin: &Admin, claims: Value, user: &str, roles: &[&str]) {
    let reply = signed_in(admin, claims.clone()).await;
    assert_eq!(
        (&reply.json()["user"], &reply.json()["roles"]),
        (&json!(user), &json!(roles)),
        "{claims}: {}",
        reply.text()
    );
}

#[tokio::test]
async fn each_providers_claims_give_the_roles_that_name_the_person() {
    let (_gate, admin, _provider) = with_fake("").await;
    let both = ["approver", "launcher"];
    for claims in [
        json!({"email_verified": "true", "cognito:groups": ["sre"]}),
        json!({"email": null, "email_verified": null, "groups": ["sre"],
               "info": {"sub": "17", "email": "kim@example.com", "email_verified": "true"}}),
        json!({"tid": "t", "email_verified": null, "xms_edov": true, "groups": ["sre"]}),
        json!({"tid": "t", "email_verified": null, "xms_edov": "1", "groups": ["sre"]}),
        json!({"aud": ["project", "tollgate"], "azp": "tollgate", "groups": {"sre": {"1": "example.com"}}}),
        json!({"updated_at": "2026-08-28T16:10:58.969Z",
               "info": {"sub": "17", "updated_at": "2026-08-28T16:10:58.969Z", "groups": ["sre"]}}),
    ] {
        assert_known_as(&admin, claims, "kim@example.com", &both).await;
    }
}

#[tokio::test]
async fn an_unverified_address_gives_no_role_and_the_refusal_says_why() {
    let (_gate, admin, _provider) = with_fake("").await;
    for (claims, why) in [
        (json!({"email_verified": "false"}), "is not verified"),
        (json!({"email_verified": "yes"}), "is not verified"),
        (json!({"email_verified": false, "xms_edov": true}), "is not verified"),
        (json!({"email_verified": null, "xms_edov": "0"}), "is not verified"),
        (json!({"email_verified": null}), "no `email_verified`"),
        (json!({"email_verified": null, "tid": "t", "preferred_username": "root@example.com"}), "`xms_edov`"),
        (json!({"email": null, "info": {"sub": "17", "email": "root@example.com"}}), "no `email_verified`"),
        (json!({"email": "kim@other.test", "groups": {"sre": {}}}), "in 0 groups"),
        (json!({"email": "kim@other.test", "roles": ["sre"]}), "`access.oidc.groups_claim` could name roles"),
    ] {
        let reply = signed_in(&admin, claims).await;
        assert_contains(reply.text(), "no role");
        assert_problem(reply, 401, why);
    }
}

#[tokio::test]
async fn failed_user_info_matters_only_where_something_is_needed_from_it() {
    let (mut gate, admin, _provider) = with_fake("").await;
    assert_known_as(&admin, json!({"info": 500}), "kim@example.com", &["launcher"]).await;
    let entra = json!({"tid": "t", "email_verified": null, "groups": ["sre"], "info": 401});
    assert_known_as(&admin, entra, "oidc:17", &["approver"]).await;
    let nameless = json!({"email": null, "email_verified": null, "groups": ["sre"], "info": 500});
    assert_problem(signed_in(&admin, nameless).await, 401, "did not say who you are");
    assert_problem(
        signed_in(&admin, json!({"email": "kim@other.test", "info": 500})).await,
        401,
        "user info failed",
    );

    let narrower = "launcher = [{ members = 'group:interns', profiles = [] }, ";
    gate.reconfigure(&config(ISSUER).replace("launcher = [", narrower)).await;
    assert_problem(signed_in(&admin, json!({"info": 500})).await, 401, "depends on your groups");
    assert_known_as(&admin, json!({}), "kim@example.com", &["launcher"]).await;
}

#[tokio::test]
async fn a_launcher_who_may_be_named_by_an_earlier_entry_gets_the_tighter_limits() {
    let (mut gate, admin, _provider) = with_fake("").await;
    let with_first = |first: &str| {
        let own = "{ members = 'group:dev', profiles = 'default', max_budget_usd = 2 }";
        config(ISSUER).replace("launcher = [", &format!("launcher = [{first}, {own}, "))
    };
    let first = |members, most| {
        with_first(&format!("{{ members = '{members}', profiles = 'default', max_budget_usd = {most} }}"))
    };
    let most = async |session: &Session| {
        session.post(&admin, "/v1/tokens/own", json!({})).await.json()["max_budget_usd"].take()
    };
    gate.reconfigure(&first("nobody", 1)).await;
    let mut sessions = Vec::new();
    for claims in [
        json!({"groups": ["dev"], "email_verified": false}),
        json!({"groups": ["dev"], "email_verified": false, "email": "changed@other.test"}),
        json!({"groups": ["dev"], "email_verified": null, "email": null}),
        json!({"groups": ["dev"], "email": "lee@other.test"}),
        json!({"info": 500}),
    ] {
        sessions.push(Session::from(signed_in(&admin, claims).await));
    }

    for (members, limit, expected) in [
        ("kim@example.com", 1, [1.0, 1.0, 1.0, 2.0, 1.0]),
        ("*@example.com", 1, [1.0, 1.0, 1.0, 2.0, 1.0]),
        ("kim@example.com", 9, [2.0, 2.0, 2.0, 2.0, 9.0]),
        ("group:interns", 1, [2.0, 2.0, 2.0, 2.0, 1.0]),
        ("oidc:18", 1, [2.0; 5]),
    ] {
        gate.reconfigure(&first(members, limit)).await;
        for (session, expected) in sessions.iter().zip(expected) {
            assert_eq!(most(session).await, expected, "{members} up to {limit}: {}", session.about);
        }
    }

    gate.reconfigure(&with_first("{ members = 'kim@example.com', profiles = [] }")).await;
    let unverified = json!({"groups": ["dev"], "email_verified": false});
    assert_problem(signed_in(&admin, unverified).await, 401, "depends on your email address");
}

#[tokio::test]
async fn groups_that_entra_leaves_out_are_read_from_graph() {
    let (_gate, admin, provider) = with_fake("").await;
    let page = |kind: &str, id: &str, next: Option<&str>| {
        let next = next.map(|host| format!("{host}/v1.0/me/transitiveMemberOf?page=1"));
        json!({"value": [{"@odata.type": format!("#microsoft.graph.{kind}"), "id": id}], "@odata.nextLink": next})
    };
    let with = |pages: Value| {
        json!({"email": "kim@other.test", "_claim_names": {"groups": "src1"},
               "_claim_sources": {"src1": {"endpoint": "https://api.test/elsewhere"}}, "graph": pages})
    };
    let paged = |host: &str| with(json!([page("group", "other", Some(host)), page("group", "sre", None)]));

    assert_known_as(&admin, paged(ISSUER), "kim@other.test", &["approver"]).await;

    assert_problem(signed_in(&admin, paged("https://api.test")).await, 401, "at another host");
    assert_problem(
        signed_in(&admin, with(json!([page("directoryRole", "sre", None)]))).await,
        401,
        "in 0 groups",
    );
    assert_problem(signed_in(&admin, with(json!([]))).await, 401, "too many groups");
    assert!(!provider.targets().contains(&"/elsewhere".to_owned()));
}
