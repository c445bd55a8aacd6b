//! The gate is the only way out, and clients that ignore the variables find it.

use std::net::UdpSocket;
use std::os::unix::net::UnixListener;

use super::attempts;
use crate::support::*;

/// With no proxy or CA variable.
const CURL: &str = "env -i /usr/bin/curl -sS -m 30 -o /dev/null -w '%{http_code} '";

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn no_socket_reaches_a_listener_outside() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    let tollgate = Tollgate::new("");
    let _unix = UnixListener::bind(tollgate.path("work/agent.sock")).unwrap();
    let send_udp = format!("echo a >/dev/udp/127.0.0.1/{}", udp.local_addr().unwrap().port());
    let tries = attempts(&[
        &format!("exec 3<>/dev/tcp/127.0.0.1/{}", origin.port()),
        "curl -m 1 --noproxy '*' --unix-socket agent.sock http://socket/; [ $? != 7 ]",
    ]);
    let script = format!("{send_udp}\n{tries}");
    udp.set_nonblocking(true).unwrap();

    assert_eq!(tollgate.isolated_output(&[], &script).await, "tried\n");
    assert!(origin.connections() == 0 && udp.recv(&mut [0; 8]).is_err());

    let open = tollgate.run(&["--isolation", "off"], &script).finish().await;
    assert_eq!(open.stdout.lines().count(), 3, "without isolation each must succeed: {open:?}");
    assert!(udp.recv(&mut [0; 8]).is_ok());
}

#[tokio::test]
#[ignore = "needs user namespaces and curl"]
async fn clients_that_ignore_the_variables_meet_the_same_policy() {
    let (secure, plain) = (Origin::ok().await, Origin::ok_over(Transport::Plain).await);
    let tollgate = Tollgate::new("policy.default = 'deny'")
        .route("api.test:443", &secure)
        .route("api.test:8443", &secure)
        .route("api.test:80", &plain);
    let urls = "https://api.test/a http://api.test/b https://api.test:8443/c https://other.test/d http://other.test/e";

    let script = format!("for url in {urls}; do {CURL} $url; done; getent ahostsv4 anything.test | head -1");
    let output = tollgate.isolated_output(&["--allow", "api.test,api.test:8443"], &script).await;

    assert!(output.starts_with("200 200 200 403 403 192.88.99."), "{output}");
    assert_eq!((secure.targets(), plain.targets()), (vec!["/a".into(), "/c".into()], vec!["/b".into()]));
    assert_eq!(tollgate.dns.queries(), [""; 0]);
    let requests = tollgate.audited_requests(5).await;
    assert_eq!(requests[2]["action"], "GET https://api.test:8443/c");
    assert_eq!(requests[4]["reason"], "policy_denied");
}

#[tokio::test]
#[ignore = "needs user namespaces and curl"]
async fn a_client_that_resolves_first_or_has_no_token_can_use_the_proxy() {
    let origin = Origin::ok().await;
    let tollgate = Tollgate::new(ALLOW_API).route("api.test:443", &origin);
    let script = format!(
        "{CURL} -x ${{HTTPS_PROXY##*@}} https://api.test/no-token
         {CURL} -x $HTTPS_PROXY --connect-to ::192.88.99.1: https://api.test/resolved"
    );

    assert_eq!(tollgate.isolated_output(&[], &script).await, "200 200 ");
    assert_eq!(origin.targets(), ["/no-token", "/resolved"]);
}

#[tokio::test]
#[ignore = "needs user namespaces and curl"]
async fn a_loopback_port_in_a_rule_appears_inside_and_passes_the_gate() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let host = format!("127.0.0.1:{}", origin.port());
    let mut tollgate = Tollgate::new("policy.default = 'deny'");
    let script = format!("echo ready; read; {CURL} http://{host}/read; {CURL} -X POST http://{host}/write");
    let mut run = tollgate.isolated(&[], &script);
    run.stdout.wait_for("ready").await;

    tollgate.configure(&format!(
        "policy.default = 'deny'\nrule = [{{ action = 'allow', host = '{host}', method = 'GET', internal = true }}]"
    ));
    run.stderr.wait_for("policy reloaded").await;

    assert_eq!(run.finish().await.stdout, "ready\n200 403 ");
    assert_eq!(origin.targets(), ["/read"]);
}

#[tokio::test]
#[ignore = "needs user namespaces, curl and Python"]
async fn other_loopback_ports_are_the_agents_own_with_or_without_the_proxy() {
    let outside = Origin::ok_over(Transport::Plain).await;
    let (tollgate, port) = (Tollgate::new("policy.default = 'deny'"), outside.port());
    tollgate.put("work/page", "own ");
    let script = format!(
        "request GET http://127.0.0.1:{port}/page
         {} -m http.server -b 127.0.0.1 {port} 2>/dev/null >&2 &
         until (: <>/dev/tcp/127.0.0.1/{port}) 2>/dev/null; do sleep 0.1; done
         for way in '' --proxytunnel '--noproxy localhost'; do curl -sS $way http://localhost:{port}/page; done",
        tool("runtimes", "python")
    );

    let runtimes = tool("runtimes", "python").replace("/bin/python", "");
    let finished = tollgate.run(&["--isolation", "required", "--read", &runtimes], &script).finish().await;

    assert_eq!(finished.stdout, "502\nown own own ");
    assert_eq!(outside.connections(), 0);
}
