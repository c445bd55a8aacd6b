//! Name servers that fail. Each is the test's own, on loopback.

use std::net::SocketAddr;

use tokio::net::UdpSocket;
use tokio::sync::watch;

use super::*;

#[derive(Clone, Copy)]
enum Fault {
    None,
    Silent,
    /// With this code of RFC 1035, section 4.1.1.
    Fails(u8),
    Garbles,
}

/// Knows `named.test` and `otel.svc.test` as 127.0.0.1, unless it has a fault.
async fn name_server(at: &str) -> (SocketAddr, watch::Sender<Fault>) {
    let (socket, onward) =
        (UdpSocket::bind(at).await.unwrap(), UdpSocket::bind("127.0.0.1:0").await.unwrap());
    let (address, (switch, fault), sound) =
        (socket.local_addr().unwrap(), watch::channel(Fault::None), Dns::start());
    ["named.test", "otel.svc.test"].iter().for_each(|name| sound.answer(name, &["127.0.0.1"]));
    tokio::spawn(async move {
        let mut packet = [0; 1500];
        while let Ok((length, peer)) = socket.recv_from(&mut packet).await {
            let fault = *fault.borrow();
            let length = match fault {
                Fault::None => {
                    onward.send_to(&packet[..length], sound.address).await.unwrap();
                    onward.recv(&mut packet).await.unwrap()
                }
                Fault::Silent => continue,
                Fault::Fails(code) => {
                    packet[2..4].copy_from_slice(&[0x81, 0x80 | code]);
                    length
                }
                Fault::Garbles => {
                    packet[2..length].fill(0xff);
                    length
                }
            };
            socket.send_to(&packet[..length], peer).await.ok();
        }
    });
    (address, switch)
}

/// A call to `named.test` costs as much as a model call.
async fn scene_with(name_servers: &str) -> Scene {
    let provider = Provider::start().await;
    let config = format!(
        "upstream = {{ dns = [{name_servers}], connect_timeout = '2s' }}
         rule = [{{ action = 'allow', host = 'named.test:*', internal = true, price_usd = {CALL_USD} }}]"
    );
    Scene::start(Tollgate::with_providers(&config, &provider.origin), provider).await
}

async fn call_by_name(scene: &Scene) -> Reply {
    scene.gate.agent.send(get(&format!("https://named.test:{}/", scene.provider.origin.port()))).await
}

async fn assert_unresolved(scene: &Scene) {
    let (reply, ()) = tokio::join!(call_by_name(scene), scene.assert_the_other_run_works());
    assert_contains(
        reply.assert_refused(502, "upstream_failed").message(),
        "named.test could not be resolved",
    );
}

#[tokio::test]
async fn a_failed_lookup_is_named_costs_nothing_and_is_not_remembered() {
    let (address, switch) = name_server("127.0.0.1:0").await;
    let scene = scene_with(&format!("'{address}'")).await;

    for fault in [Fault::Silent, Fault::Fails(2), Fault::Fails(5), Fault::Garbles] {
        switch.send_replace(fault);
        assert_unresolved(&scene).await;
    }
    switch.send_replace(Fault::None);

    call_by_name(&scene).await.assert_ok();
    scene.assert_charged(5, 0).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_system_without_a_name_server_works_once_it_has_one() {
    use super::namespace::{in_namespaces, shell};
    in_namespaces(async {
        let settings = tempfile::NamedTempFile::new().unwrap();
        shell(&format!("mount --bind {:?} /etc/resolv.conf", settings.path())).await;
        let scene = scene_with("").await;
        assert_unresolved(&scene).await;

        std::fs::write(&settings, "nameserver 127.0.0.1\n").unwrap();
        assert_unresolved(&scene).await;
        let _server = name_server("127.0.0.1:53").await;

        call_by_name(&scene).await.assert_ok();
        scene.assert_charged(3, 0).await;
    })
    .await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_change_of_name_servers_is_followed() {
    use super::namespace::{in_namespaces, shell};
    in_namespaces(async {
        let settings = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&settings, "nameserver 127.0.0.1\n").unwrap();
        shell(&format!("mount --bind {:?} /etc/resolv.conf", settings.path())).await;
        let ((_, old), _new) = (name_server("127.0.0.1:53").await, name_server("127.0.0.2:53").await);
        let scene = scene_with("").await;
        call_by_name(&scene).await.assert_ok();

        old.send_replace(Fault::Fails(5));
        std::fs::write(&settings, "nameserver 127.0.0.2\n").unwrap();

        call_by_name(&scene).await.assert_ok();
    })
    .await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_search_list_completes_the_operators_names_and_not_the_agents() {
    use super::namespace::{in_namespaces, shell};
    in_namespaces(async {
        let settings = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&settings, "nameserver 127.0.0.1\nsearch test\noptions ndots:5\n").unwrap();
        shell(&format!("mount --bind {:?} /etc/resolv.conf", settings.path())).await;
        let (_server, collector) =
            (name_server("127.0.0.1:53").await, Origin::ok_over(Transport::Plain).await);
        let url = format!("http://otel.svc:{}/v1/logs", collector.port());
        let config = format!(
            "upstream.dns = []
             audit.otlp.url = '{url}'
             rule = [{{ action = 'allow', host = '*:*', internal = true }}]"
        );
        let gate = Tollgate::new(&config).start().await;

        gate.agent.send(get(&url)).await.assert_refused(502, "upstream_failed");

        until("an export", || !collector.requests().is_empty()).await;
    })
    .await;
}
