//! TCP from an isolated agent whose clients know no proxy.

use super::greeter;
use crate::support::*;

/// `greet HOST PORT` prints the server's first line, or `closed`.
const GREET: &str =
    "greet() { head -1 2>/dev/null <\"/dev/tcp/$1/$2\" | grep . || echo closed; } 2>/dev/null";

async fn run(tollgate: &Tollgate, flags: &[&str], script: &str) -> Finished {
    let flags = [&["--isolation", "required"], flags].concat();
    tollgate.run(&flags, &format!("{GREET}\n{script}")).finish().await.assert_success()
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn two_names_on_one_port_are_told_apart_and_nobody_is_asked() {
    let (one, two) = (greeter("one").await, greeter("two").await);
    let tollgate = Tollgate::new("").route("one.test:25", &one).route("two.mail.test:25", &two);
    // More names than there are addresses for.
    let script = "greet ONE.test. 25; getent ahostsv4 n{1..300}.test >/dev/null
        greet two.mail.test 25; greet one.test 25; greet three.test 25";

    let finished = run(&tollgate, &["--allow-tcp", "one.test:25,*.mail.test:25"], script).await;

    assert_eq!(finished.stdout, "one\ntwo\none\nclosed\n");
    assert_contains(&finished.stderr, "`--allow-tcp three.test:25`");
    assert_eq!(tollgate.dns.queries(), [""; 0]);
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_connection_with_no_route_is_named_with_a_flag_that_opens_it() {
    let (named, local) = (greeter("named").await, greeter("local").await);
    let tollgate = Tollgate::new("").route("git.test:22", &named).route("192.0.2.7:22", &named);
    let port = local.port();
    let script = format!(
        "greet git.test 22; greet git.test 22; greet 192.0.2.7 22; greet localhost {port}; greet localhost 1"
    );

    let refused = run(&tollgate, &[], &script).await;

    assert_eq!(refused.stdout, "closed\n".repeat(5));
    assert_contains(&refused.stderr, "3 refused");
    let advised = refused.stderr.split('`').filter(|part| part.starts_with("--allow-tcp "));
    let flags: Vec<_> = advised.flat_map(|flag| flag.split(' ')).collect();
    let opened = run(&tollgate, &flags, &script).await;
    assert_eq!(opened.stdout, "named\nnamed\nnamed\nlocal\nclosed\n");
    assert_contains(&opened.stderr, "0 refused");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_name_leads_to_an_internal_address_only_with_a_second_flag_and_the_run_can_be_learned() {
    let (server, mut tollgate) = (greeter("hello").await, Tollgate::new(""));
    tollgate.dns.answer("db.test", &["127.0.0.1"]);
    let (host, script) = (format!("db.test:{}", server.port()), format!("greet db.test {}", server.port()));

    let refused = run(&tollgate, &["--allow-tcp", &host], &script).await;
    assert_eq!(refused.stdout, "closed\n");
    assert_contains(&refused.stderr, &format!("`--allow-internal {host}`"));
    assert_eq!(
        run(&tollgate, &["--allow-tcp", &host, "--allow-internal", &host], &script).await.stdout,
        "hello\n"
    );

    let learned = tollgate.cli(&["learn", "last"]).await.assert_success().stdout;
    assert_contains(&learned, "protocol = \"tcp\"");
    tollgate.configure(&learned);
    tollgate.cli(&["check"]).await.assert_success();
    assert_eq!(tollgate.json(&["replay", "last"]).await["unchanged"], 1);
    assert_eq!(run(&tollgate, &[], &script).await.stdout, "hello\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn last_bytes_are_delivered_and_a_server_that_stays_open_does_not_keep_the_run() {
    let got = Journal::default();
    let journal = got.clone();
    let server = Origin::raw(Transport::Plain, move |mut wire| {
        let journal = journal.clone();
        async move {
            journal.push(wire.rest().await);
            std::future::pending::<()>().await;
        }
    })
    .await;
    let tollgate = Tollgate::new("").route("log.test:514", &server);

    let finished = run(&tollgate, &["--allow-tcp", "log.test:514"], "echo bye >/dev/tcp/log.test/514").await;

    assert_eq!(got.all(), [b"bye\n"]);
    assert_lacks(&finished.stderr, "Ctrl-C charges");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn it_works_under_a_gateway_which_also_learns_what_had_no_route() {
    let (one, two) = (greeter("one").await, greeter("two").await);
    let config = "rule = [
        { action = 'deny', host = 'prod.test:25', protocol = 'tcp' },
        { action = 'allow', host = '*.test:25', protocol = 'tcp' },
    ]";
    let mut gateway =
        Tollgate::new(config).route("one.test:25", &one).route("two.test:25", &two).start().await;
    let admin = gateway.admin().await.with_token("dev", "launcher").await;
    let laptop = Tollgate::new("").env("TOLLGATE_URL", &admin.url("/")).env("TOLLGATE_TOKEN", &admin.token);

    let finished =
        run(&laptop, &[], "for host in one two prod; do greet $host.test 25; done; greet git.test 22").await;

    assert_eq!(finished.stdout, "one\ntwo\nclosed\nclosed\n");
    for part in
        ["2 refused", "TCP to prod.test:25 is denied", "No rule opens a TCP connection to git.test:22"]
    {
        assert_contains(&finished.stderr, part);
    }
    assert_lacks(&finished.stderr, "error:");
    laptop.run(&["--allow-tcp", "git.test:22"], "true").finish().await.assert_failure(&["--allow-tcp"]);
}

#[tokio::test]
#[ignore = "needs user namespaces, nftables in the kernel and Python"]
async fn the_agents_server_on_all_addresses_answers_for_no_other_host() {
    let (tollgate, python) = (Tollgate::new(""), tool("runtimes", "python"));
    let agent = r#"
import socket
outward = socket.socket(type=socket.SOCK_DGRAM)
outward.connect(("192.0.2.7", 53))
servers = [socket.create_server(("", 5432)), socket.create_server(("", 5433), family=socket.AF_INET6, dualstack_ipv6=True)]
for port in 5432, 5433:
    hosts = ["localhost", "0.0.0.0", socket.gethostname(), outward.getsockname()[0], "db.test", "192.0.2.7"]
    print(*("own" if socket.socket().connect_ex((host, port)) == 0 else "closed" for host in hosts))
"#;
    tollgate.put("work/agent.py", agent);

    let finished =
        run(&tollgate, &["--read", &python.replace("/bin/python", "")], &format!("{python} agent.py")).await;

    assert_eq!(finished.stdout, "own own own own closed closed\n".repeat(2));
    assert_contains(&finished.stderr, "4 refused");
    assert_contains(&finished.stderr, "`--allow-tcp db.test:5432`");
}
