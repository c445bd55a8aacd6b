//! No descriptor is left, although each run keeps to its share: the limit of the running process is lowered.

use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use super::namespace::{in_namespaces, shell};
use super::*;

/// `None` gives it back all that it had.
fn limit(gate: &Gateway, descriptors: Option<u64>) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let limit = Rlimit { current: descriptors.or(maximum), maximum };
    prlimit(Some(gate.server.process.id()), Resource::Nofile, limit).unwrap();
}

#[tokio::test]
async fn open_connections_go_on_and_new_ones_wait_until_there_are_descriptors_again() {
    let mut scene = Scene::new("").await;
    let (agent, other) = (scene.gate.agent.clone(), scene.other.clone());
    let mut undialled = agent.open("api.anthropic.com:443", Http::One).await;
    let mut dialled = other.open("api.openai.com:443", Http::Two).await;
    dialled.send(Api::Chat.hello(&other)).await.assert_ok();

    limit(&scene.gate, Some(0));
    let waiting = agent.spawn(Api::Chat.hello(&agent));
    scene.gate.server.process.stderr.wait_for("cannot accept connections: Too many open files").await;
    let refused = undialled.send(Api::Messages.hello(&agent)).await;
    assert_contains(refused.assert_refused(502, "upstream_failed").message(), "Too many open files");
    dialled.send(Api::Chat.hello(&other)).await.assert_ok();

    limit(&scene.gate, None);
    waiting.await.unwrap().assert_ok();
    undialled.send(Api::Messages.hello(&agent)).await.assert_ok();
    scene.assert_charged(4, 0).await;
}

#[tokio::test]
async fn a_first_call_that_takes_the_last_descriptor_does_not_lose_the_systems_roots() {
    let (origin, roots) = (Origin::ok().await, tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&roots, origin_ca()).unwrap();
    let tollgate = Tollgate::new(&format!("upstream.ca_files = []\n{ALLOW_API}"));
    let tollgate = tollgate.env("SSL_CERT_FILE", roots.path().to_str().unwrap());
    let gate = tollgate.route("api.test:443", &origin).start().await;
    let mut connection = gate.agent.open("api.test:443", Http::One).await;

    for descriptors in 0..100 {
        limit(&gate, Some(descriptors));
        let reply = connection.send(get("https://api.test/")).await;
        if reply.status == 200 {
            return assert!(descriptors > 0);
        }
        assert_contains(reply.assert_refused(502, "upstream_failed").message(), "Too many open files");
    }
    panic!("no call got through");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_guard_stays_closed_when_it_cannot_tell_whether_an_address_is_its_own() {
    in_namespaces(async {
        shell("ip address add 10.0.0.1/32 dev lo").await;
        let config = "proxy = { listen = '0.0.0.0:8899', allow_plaintext = true }
            rule = [{ action = 'allow', host = '10.0.0.1:8899', internal = true }]";
        let gate = Tollgate::on_sqlite(config).start().await;
        let mut connection = gate.agent.open("10.0.0.1:8899", Http::One).await;

        limit(&gate, Some(0));

        connection.send(get("https://10.0.0.1:8899/")).await.assert_refused(403, "internal_address");
    })
    .await;
}
