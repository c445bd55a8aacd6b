//! Keys and stand-ins in a URL.

use crate::support::*;

const KEY: &str = "123456:AAH-realBotKey0123456789abcdef";

async fn start(fields: &str, origin: &Origin) -> (Gateway, String) {
    let config = format!(
        "rule = [{{ action = 'allow', host = '*.test' }}]
         [[credential]]
         name = 'bot'
         env = 'BOT_TOKEN'
         secret.env = 'BOT_TOKEN'
         host = 'api.test'
         {fields}"
    );
    let tollgate = Tollgate::new(&config).env("BOT_TOKEN", KEY);
    let gate = tollgate.route("api.test:443", origin).route("other.test:443", origin).start().await;
    let stand_in = gate.agent.env["BOT_TOKEN"].clone();
    (gate, stand_in)
}

const IN_PATH: &str = "path_key = ['/bot{key}', '/file/bot{key}']\nprefix = '123456:'";

#[tokio::test]
async fn a_key_in_the_path_is_swapped_and_comes_back_nowhere() {
    let origin = Origin::new(Transport::Tls, async |seen: Seen| {
        let escaped = seen.target.replace(':', "%3A");
        respond(302, &[("location", &seen.target), ("link", &escaped)], full(format!("Cannot GET {escaped}")))
    });
    let origin = origin.await;
    let (gate, stand_in) = start(IN_PATH, &origin).await;

    for (path, http) in ["/botKEY/getMe?a=%2f", "/file/botKEY/a/b.jpg", "/botKEY"]
        .into_iter()
        .zip(BOTH_VERSIONS.into_iter().cycle())
    {
        for spelt in [stand_in.clone(), stand_in.replace(':', "%3A")] {
            let reply = gate
                .agent
                .send_over(http, get(&format!("https://api.test{}", path.replace("KEY", &spelt))))
                .await;

            assert_eq!((reply.status, origin.targets().pop().unwrap()), (302, path.replace("KEY", KEY)));
            assert_lacks(format!("{reply:?}"), "realBotKey");
        }
    }
    let records = gate.audited_requests(6).await;
    assert_eq!(records[0]["action"], "GET https://api.test/bot[stand-in for bot]/getMe?a=%2f");
    assert_lacks(format!("{records:?}"), "realBotKey");
}

#[tokio::test]
async fn a_failed_request_does_not_show_the_key_in_its_path() {
    let origin = Origin::raw(Transport::Tls, async |_| {}).await;
    let (gate, stand_in) = start(IN_PATH, &origin).await;

    let reply = gate.agent.send(get(&format!("https://api.test/bot{stand_in}/getMe"))).await;

    reply.assert_refused(502, "upstream_failed");
    assert_lacks(format!("{reply:?}{:?}", gate.audited_requests(1).await), "realBotKey");
}

#[tokio::test]
async fn a_strangers_key_in_the_path_is_refused_however_the_path_is_spelt() {
    let origin = Origin::ok().await;
    let (gate, stand_in) = start(IN_PATH, &origin).await;
    let send = async |path: &str| gate.agent.send(get(&format!("https://api.test{path}"))).await;

    for path in ["/bot9:theirs/send", "/BOT9:theirs/send", "/%62ot9%3Atheirs/send", "/file%2Fbot9:theirs/a"] {
        send(path).await.assert_refused(403, "foreign_key");
    }
    assert_lacks(format!("{:?}", gate.audited_requests(4).await), "theirs");
    for path in ["//bot9:theirs/send", &format!("/bot{stand_in}/../bot9:theirs/send")] {
        send(path).await.assert_refused(400, "bad_request");
    }
    assert!(origin.requests().is_empty());
}

#[tokio::test]
async fn a_stand_in_anywhere_else_in_a_url_is_refused() {
    let origin = Origin::ok().await;
    for fields in ["", IN_PATH] {
        let (gate, stand_in) = start(fields, &origin).await;
        for url in [
            "api.test/v1/KEY/status",
            "api.test/?token=KEY",
            "api.test/botKEY/send?text=KEY",
            "api.test/botKEY/KEY",
            "api.test/%62otKEY/send",
            "api.test/botKEY%2Fsend",
            "other.test/botKEY/send",
        ] {
            for spelt in [stand_in.clone(), stand_in.replace("toll", "%74oll")] {
                let reply = gate.agent.send(get(&format!("https://{}", url.replace("KEY", &spelt)))).await;
                assert_eq!(reply.reason(), Some("credential_scope"), "{url} with {fields}");
            }
        }
    }
    assert!(origin.requests().is_empty());
}

#[tokio::test]
async fn a_field_named_key_is_a_key_only_if_it_looks_like_one() {
    let (gate, stand_in) = start("", &Origin::ok().await).await;
    let list = async |key: &str| {
        gate.agent.send(get(&format!("https://api.test/caches?key={key}")).bearer(&stand_in)).await
    };
    let digest = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b";

    for name in ["X", "node-cache-Linux-x64-npm", &format!("Linux-cargo-{digest}"), digest] {
        list(name).await.assert_ok();
    }
    for key in ["AIzaSyA-their_own-key_01234", "theirOwnKey0123456789xyz"] {
        list(key).await.assert_refused(403, "foreign_key");
    }
    gate.agent.send(get(&format!("https://api.test/?key={digest}"))).await.assert_refused(403, "foreign_key");
}
