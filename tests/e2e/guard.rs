//! The address guard and name resolution. Requests go only to listeners that a test has started;
//! every other address is judged offline, by `explain`.

use crate::support::*;

fn allow(hosts: &[String], internal: &str) -> String {
    format!("rule = [{{ name = 'local', action = 'allow', host = {hosts:?}, internal = {internal} }}]")
}

/// A policy that allows exactly these addresses, as far as a rule can.
fn allow_addresses(addresses: &str, internal: &str) -> Tollgate {
    Tollgate::new(&allow(&Vec::from_iter(addresses.split_whitespace().map(str::to_owned)), internal))
}

async fn assert_explained(tollgate: &Tollgate, addresses: &str, verdict: &str) {
    for address in addresses.split_whitespace() {
        let explained = tollgate.explain("GET", &format!("http://{address}/")).await;
        assert_eq!(explained["verdict"], verdict, "{address}: {explained}");
        if verdict == "deny" {
            assert_contains(explained["reason"].to_string(), "internal");
        }
    }
}

const PRIVATE: &str = "127.0.0.1 127.255.255.254 10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1
    [::1] [fc00::1] [fd12:3456::1] [::ffff:10.0.0.1] [64:ff9b::a00:1]";

const RESERVED: &str = "0.0.0.0 0.1.2.3 169.254.1.1 192.0.0.1 192.88.99.1 192.0.2.1 198.51.100.1 203.0.113.1
    198.18.0.1 198.19.255.255 224.0.0.1 240.0.0.1 255.255.255.255
    [::] [100::1] [5f00::1] [fe80::1] [fec0::1] [ff02::1] [2001::1] [2001:1ff::1] [2001:db8::1] [3fff::1]
    [::808:808] [::ffff:0:808:808] [64:ff9b:1::808:808] [2002:808:808::1]
    [2606:4700::5efe:a00:1] [2606:4700::200:5efe:7f00:1]";

const METADATA: &str =
    "169.254.169.254 169.254.170.2 169.254.170.23 168.63.129.16 100.100.100.200 192.0.0.192
    169.254.42.42 [fd00:ec2::254] [fd00:ec2::23] [fd20:ce::254] [fd00:42::42]
    [::ffff:169.254.169.254] [64:ff9b::a9fe:a9fe] metadata.google.internal";

const PUBLIC: &str = "8.8.8.8 172.15.255.255 172.32.0.1 100.63.255.255 100.128.0.1 198.20.0.1 223.255.255.255
    [2606:4700::1111] [2001:200::1] [::ffff:8.8.8.8] [64:ff9b::808:808]";

#[tokio::test]
async fn a_rule_that_allows_a_host_does_not_open_internal_addresses() {
    for addresses in [PRIVATE, RESERVED] {
        assert_explained(&allow_addresses(addresses, "false"), addresses, "deny").await;
    }
}

#[tokio::test]
async fn public_addresses_are_open() {
    assert_explained(&allow_addresses(PUBLIC, "false"), PUBLIC, "allow").await;
}

#[tokio::test]
async fn a_rule_can_open_private_addresses_or_only_some_ranges() {
    assert_explained(&allow_addresses(PRIVATE, "true"), PRIVATE, "allow").await;

    let some = allow_addresses("10.1.2.3 10.2.0.1 127.0.0.1", "['10.1.0.0/16']");
    assert_explained(&some, "10.1.2.3", "allow").await;
    assert_explained(&some, "10.2.0.1 127.0.0.1", "deny").await;
}

#[tokio::test]
async fn nothing_opens_a_metadata_address() {
    for internal in ["true", "['0.0.0.0/0', '::/0']"] {
        assert_explained(&allow_addresses(METADATA, internal), METADATA, "deny").await;
    }
}

#[tokio::test]
async fn a_loopback_listener_that_no_rule_opens_gets_no_connection() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let hosts = ["127.0.0.1", "localhost", "inside.test", "[::ffff:127.0.0.1]"];
    let hosts = hosts.map(|host| format!("{host}:{}", origin.port()));
    let mut gate = Tollgate::new(&allow(&hosts, "false")).start().await;
    gate.dns.answer("inside.test", &["127.0.0.1"]);

    for host in &hosts {
        gate.agent.send(get(&format!("http://{host}/"))).await.assert_refused(403, "internal_address");
    }
    assert_eq!(origin.connections(), 0);

    gate.reconfigure(&allow(&hosts, "true")).await;
    for host in &hosts {
        gate.agent.send(get(&format!("http://{host}/"))).await.assert_ok();
    }
}

#[tokio::test]
async fn a_pooled_connection_does_not_open_an_address_to_another_rule() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let host = format!("inside.test:{}", origin.port());
    let tollgate = Tollgate::new(&format!(
        "rule = [
            {{ name = 'opened', action = 'allow', host = '{host}', path = '/open', internal = true }},
            {{ name = 'closed', action = 'allow', host = '{host}' }},
        ]"
    ));
    tollgate.dns.answer("inside.test", &["127.0.0.1"]);
    let gate = tollgate.start().await;

    gate.agent.send(get(&format!("http://{host}/open"))).await.assert_ok();
    gate.agent.send(get(&format!("http://{host}/other"))).await.assert_refused(403, "internal_address");

    assert_eq!(origin.targets(), ["/open"]);
}

#[tokio::test]
async fn unusual_spellings_of_an_address_are_refused() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let gate = Tollgate::new(&allow(&[origin.address.to_string()], "true")).start().await;

    for spelling in
        ["2130706433", "0x7f000001", "0x7f.0.0.1", "0177.0.0.1", "127.000.0.1", "127.1", "[::1%25lo]"]
    {
        let host = format!("{spelling}:{}", origin.port());
        let reply = gate.agent.send_raw("GET", &format!("http://{host}/"), &host).await;
        assert_eq!(reply.status, 400, "{spelling}: {reply:?}");
    }
    assert_eq!((origin.connections(), gate.dns.queries()), (0, vec![]));
}

// Other systems have no address but 127.0.0.1 on the loopback interface.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn only_the_address_that_was_vetted_is_dialled() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let closed = Origin::raw_at(([127, 0, 0, 2], origin.port()).into(), Transport::Plain, async |_| ()).await;
    let hosts = ["rebinding.test", "mixed.test"].map(|host| format!("{host}:{}", origin.port()));
    let gate = Tollgate::new(&allow(&hosts, "['127.0.0.1/32']")).start().await;
    gate.dns.answer("rebinding.test", &["127.0.0.1"]);
    gate.dns.answer("rebinding.test", &["127.0.0.2"]);
    gate.dns.answer("mixed.test", &["127.0.0.2", "127.0.0.1"]);

    gate.agent.send(get(&format!("http://{}/", hosts[0]))).await.assert_ok();
    for host in &hosts {
        let reply = gate.agent.send(get(&format!("http://{host}/"))).await;
        assert!(matches!(reply.reason(), None | Some("internal_address")), "{reply:?}");
    }

    assert_eq!(closed.connections(), 0);
}

#[tokio::test]
async fn a_name_that_does_not_resolve_is_refused() {
    let gate = Tollgate::new(ALLOW_API).start().await;
    let reply = gate.agent.send(get("https://api.test/")).await;
    assert_contains(reply.assert_refused(502, "upstream_failed").message(), "api.test");
    assert!(gate.dns.queries().contains(&"api.test".to_owned()));
}

#[tokio::test]
async fn a_name_is_not_looked_up_until_its_request_is_allowed() {
    let gate = Tollgate::new(ASK_TO_DELETE).start().await;

    gate.agent.send(get("https://secret-data.other.test/")).await.assert_refused(403, "policy_denied");
    gate.agent.send(get("http://secret-data.other.test/")).await.assert_refused(403, "policy_denied");
    assert_eq!(gate.explain("GET", "https://api.test/").await["verdict"], "allow");
    let held = gate.agent.spawn(call("DELETE", "https://api.test/"));
    let approval = gate.pending_approval().await;
    assert_eq!(gate.dns.queries(), [""; 0]);

    gate.approve(&approval).await;
    held.await.unwrap().assert_refused(502, "upstream_failed");
    assert!(gate.dns.queries().contains(&"api.test".to_owned()));
}

#[tokio::test]
async fn tollgates_own_listener_cannot_be_opened() {
    let mut gate = Tollgate::new("").start().await;
    let own = gate.server.address;
    let hosts = ["127.0.0.1", "localhost", "self.test"].map(|host| format!("{host}:{}", own.port()));
    gate.dns.answer("self.test", &["127.0.0.1"]);
    gate.reconfigure(&allow(&hosts, "true")).await;
    for host in &hosts {
        gate.agent.send(get(&format!("http://{host}/"))).await.assert_refused(403, "internal_address");
    }

    gate.reconfigure(&format!("upstream.connect_to.'api.test:80' = '{own}'\n{ALLOW_API}")).await;
    gate.agent.send(get("http://api.test/")).await.assert_refused(403, "internal_address");
}
