//! Clients and servers that are slow, stall or reset the connection.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join_all;

use super::cable::Cable;
use super::*;

const IMPATIENT: &str = "upstream.idle_timeout = '2s'";

/// A model call as an HTTP/1 client writes it.
fn written_call(agent: &Agent) -> String {
    let (key, body) = (&agent.env["OPENAI_API_KEY"], Api::Chat.request(false).to_string());
    format!(
        "POST /v1/chat/completions HTTP/1.1\r\nHost: api.openai.com\r\nAuthorization: Bearer {key}\r\n\
         Content-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

#[tokio::test]
async fn a_server_that_resets_is_not_called_again_and_the_call_is_charged_in_full() {
    let provider = Provider::start().await;
    let cable = Cable::to(provider.origin.address).await;
    let tollgate = provider.behind_tollgate("").route_to("api.openai.com:443", cable.address);
    let scene = Scene::start(tollgate, provider).await;
    let (agent, billed) = (&scene.gate.agent, || scene.provider.billed.load(SeqCst));

    for (round, http) in BOTH_VERSIONS.into_iter().enumerate() {
        let begun = scene.stream(agent, http, "stall").await;
        let resetting = async {
            until("the second call to arrive", || billed() == 3 * round + 2).await;
            cable.reset();
        };
        let (unanswered, ()) =
            tokio::join!(agent.send_over(http, scripted_call(agent, "say nothing")), resetting);

        assert_contains(unanswered.assert_refused(502, "upstream_failed").message(), "api.openai.com");
        assert!(drain(begun).await.is_err(), "{http:?} saw a clean end");
        scene.other.send_over(http, Api::Chat.hello(&scene.other)).await.assert_ok();
    }

    assert_eq!(billed(), 6);
    scene.assert_charged(2, 4).await;
}

#[tokio::test]
async fn a_client_that_resets_pays_for_what_was_sent_and_its_upload_does_not_look_whole() {
    let scene = Scene::new("").await;
    let cable = Cable::to(scene.gate.server.address).await;
    let agent = Agent { proxy: cable.address, ..scene.gate.agent.clone() };
    let (mut kept, mut uploads) = (Vec::new(), Vec::new());
    for http in BOTH_VERSIONS {
        let ((feed, body), uploader) = (fed(), agent.clone());
        feed.send("the start of a file").await;
        uploads.push(tokio::spawn(async move {
            uploader.send_over(http, call("PUT", "https://api.test/").body(body)).await
        }));
        kept.push((feed, scene.stream(&agent, http, "wait").await));
    }
    let mut half_sent = agent.secure_tunnel("api.openai.com:443", &[]).await;
    half_sent.send(written_call(&agent).trim_end_matches('}')).await;
    until("the uploads to begin", || scene.provider.begun.load(SeqCst) == 4).await;

    uploads.iter().for_each(|upload| upload.abort());
    cable.reset();

    until("the uploads to break off", || scene.provider.abandoned.load(SeqCst) == 2).await;
    scene.assert_the_other_run_works().await;
    scene.provider.cue.send_replace(true);
    scene.assert_charged(3, 0).await;
    assert_eq!(scene.provider.billed.load(SeqCst), 3);
}

#[tokio::test]
async fn a_server_that_stalls_at_any_point_is_given_up() {
    let scene = Scene::new(IMPATIENT).await;
    let agent = &scene.gate.agent;
    let stalls = BOTH_VERSIONS.map(async |http| {
        let (feed, body) = fed();
        feed.send("the start of a file").await;
        let upload = call("PUT", "https://api.test/").header("x-script", "read nothing").body(body);
        let (unread, unanswered, cut_short, unfinished) = tokio::join!(
            agent.send_over(http, upload),
            agent.send_over(http, scripted_call(agent, "say nothing")),
            agent.send_over(http, scripted_call(agent, "begin a short reply")),
            async { drain(scene.stream(agent, http, "stall").await).await },
        );
        for reply in [unread, unanswered, cut_short] {
            assert_contains(reply.assert_refused(504, "upstream_timeout").message(), "nothing moved for 2s");
        }
        assert!(unfinished.is_err(), "{http:?} saw a clean end");
    });

    tokio::join!(join_all(stalls), scene.assert_the_other_run_works());

    scene.assert_charged(1, 6).await;
}

#[tokio::test]
async fn a_client_that_stops_reading_is_cut_off_and_frees_the_server() {
    let scene = Scene::new(IMPATIENT).await;
    let mut wire = scene.gate.agent.secure_tunnel("api.test:443", &[]).await;
    wire.send("GET / HTTP/1.1\r\nHost: api.test\r\nx-script: flood\r\n\r\n").await;

    scene.assert_the_other_run_works().await;
    until("the server to be let go", || scene.provider.abandoned.load(SeqCst) == 1).await;

    assert!(!wire.rest().await.ends_with(b"\r\n0\r\n\r\n"), "the reply looks whole");
    assert_eq!(scene.gate.audited_requests(2).await.len(), 2);
    scene.assert_charged(1, 0).await;
}

#[tokio::test]
async fn an_unread_http2_stream_holds_up_no_other_on_either_of_its_connections() {
    let scene = Scene::new("").await;
    let (agent, other) = (&scene.gate.agent, &scene.other);
    let mut connection = agent.open("api.openai.com:443", Http::Two).await;
    let unread = connection.stream(scripted_call(agent, "flood")).await;

    for _ in 0..10 {
        connection.send(Api::Chat.hello(agent)).await.assert_ok();
        other.send_over(Http::Two, Api::Chat.hello(other)).await.assert_ok();
    }
    assert_eq!(scene.provider.origin.connections(), 1);

    scene.gate.cli(&["runs", "stop", &scene.gate.run]).await.assert_success();
    until("the server to be let go", || scene.provider.abandoned.load(SeqCst) == 1).await;
    assert!(drain(unread.into_body()).await.is_err());
    scene.assert_charged(20, 1).await;
}

#[tokio::test]
async fn a_call_that_comes_a_byte_at_a_time_may_outlast_the_idle_limit() {
    let scene = Scene::new(IMPATIENT).await;
    let mut wire = scene.gate.agent.secure_tunnel("api.openai.com:443", &[]).await;
    let trickle = async {
        for byte in written_call(&scene.gate.agent).bytes() {
            wire.send([byte]).await;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };

    tokio::join!(trickle, scene.assert_the_other_run_works());

    wire.reply().await.assert_ok();
    scene.assert_charged(2, 0).await;
}
