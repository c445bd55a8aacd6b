//! Unmodified clients in an isolated run, and real servers outside it.

use std::net::TcpListener;

use crate::support::*;

#[tokio::test]
#[ignore = "needs user namespaces, PostgreSQL and psycopg"]
async fn psycopg_reaches_postgresql_by_name() {
    let postgres = Postgres::new().await;
    let tollgate = Tollgate::new("").route_to("db.test:5432", postgres.address);
    let url = format!("postgres://tollgate:{DATABASE_PASSWORD}@db.test/postgres?sslmode=require");
    let query =
        format!("import psycopg; print(psycopg.connect('{url}').execute('SELECT 6 * 7').fetchone()[0])");
    let python = tool("psycopg", "python");
    let run = async |flags: &[&str]| {
        tollgate
            .cli(&[&["run", "--isolation", "required"], flags, &["--", &python, "-c", &query]].concat())
            .await
    };

    run(&[]).await.assert_failure(&["Connection refused", "`--allow-tcp db.test:5432`"]);
    assert_eq!(run(&["--allow-tcp", "db.test:5432"]).await.assert_success().stdout, "42\n");
}

#[tokio::test]
#[ignore = "needs user namespaces and OpenSSH"]
async fn ssh_runs_a_command_on_a_real_server() {
    let (ssh, sshd) = (tool("ssh/usr", "ssh"), tool("ssh/usr", "../sbin/sshd"));
    // On an address of its own, nothing takes the port before sshd does.
    let address = TcpListener::bind("127.0.55.1:0").unwrap().local_addr().unwrap();
    let tollgate = Tollgate::new("").route_to("build.test:22", address);
    let (root, keygen) = (tollgate.path("").display().to_string(), tool("ssh/usr", "ssh-keygen"));
    let keys = format!(
        "for key in login ../host; do {keygen} -q -t ed25519 -N '' -f $key; done
         echo build.test $(cat ../host.pub) >known"
    );
    tollgate.outside(&keys).await;
    tollgate.put("passwd", &format!("dev:x:1000:1000::{root}home:/bin/sh\n"));
    // As an ordinary user in namespaces of its own, it needs no account on this machine.
    let server = format!(
        "mount --bind {root}passwd /etc/passwd
         LD_LIBRARY_PATH=$(echo $(dirname {ssh})/../lib/*-linux-gnu) exec unshare --map-user=1000 --map-group=1000 \
           {sshd} -D -e -f /dev/null -h {root}host -o ListenAddress={address} -o PidFile=none -o StrictModes=no \
           -o AuthorizedKeysFile={root}work/login.pub"
    );
    let mut server = Process::spawn(
        tollgate.other_command("unshare", &["--map-root-user", "--mount", "sh", "-ec", &server]),
    );
    server.stderr.wait_for("Server listening").await;
    let script = format!(
        "head -c 1000000 /dev/zero | {ssh} -F none -i login -o UserKnownHostsFile=known -o BatchMode=yes dev@build.test wc -c"
    );
    let programs = ssh.replace("/usr/bin/ssh", "");
    let run = async |flags: &[&str]| {
        tollgate
            .run(&[&["--isolation", "required", "--read", &programs], flags].concat(), &script)
            .finish()
            .await
    };

    run(&[]).await.assert_failure(&["1 refused", "`--allow-tcp build.test:22`"]);
    assert_eq!(run(&["--allow-tcp", "build.test:22"]).await.assert_success().stdout, "1000000\n");
    assert!(tollgate.audited_requests(2).await[1]["bytes_sent"].as_u64() > Some(1_000_000));
}
