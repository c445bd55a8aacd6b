//! What an isolated agent can and cannot do with files.

use std::fs;
use std::os::unix::fs::symlink;

use super::attempts;
use crate::support::*;

const KEY: &str = "real-key-0123456789";
const WITH_SECRETS: &str = "credential = [
    { name = 'a', env = 'A', host = 'a.test', secret = { file = 'work/keys/a' } },
    { name = 'b', env = 'B', host = 'b.test', secret = { command = ['~/print-key'] } },
    { name = 'c', env = 'C', host = 'c.test', secret = { command = ['uname'] } },
    { name = 'd', env = 'D', host = 'd.test', secret = { file = 'work/late' } },
]";

fn with_secrets() -> Tollgate {
    let tollgate = Tollgate::new(WITH_SECRETS).in_plain_sight();
    tollgate.put("work/keys/a", KEY);
    tollgate.put("home/print-key", "#!/bin/sh\ncat ~/.aws/credentials");
    tollgate.put("home/.aws/credentials", KEY);
    tollgate
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn what_is_tollgates_can_be_neither_read_nor_changed() {
    let commands = [
        "ls ../state",
        "cat ../state/store.key",
        "chmod 700 ../state",
        "cat ../tollgate.toml",
        "echo >>../tollgate.toml",
        "chmod 600 keys/a",
        "cat keys/a",
        "rm -f keys/a",
        "ln keys/a copy",
        "mv keys elsewhere",
        "mv ../state ../elsewhere",
        "mkdir -p ~/.config && mv ~/.config ~/elsewhere",
        "mkdir -p ~/.config/tollgate && touch ~/.config/tollgate/config.toml",
        "rm -f report.json",
        "echo BASE_URL=elsewhere >>settings",
        "echo >>~/print-key",
        "echo >>../origin-ca.pem",
        "mv ../bin/tollgate ../bin/old",
        "chmod 777 ../bin/tollgate",
        "echo >>$SSL_CERT_FILE",
        "touch ../bin/uname",
    ];
    let tried = async |isolation: &str, commands: &[&str]| {
        let (tollgate, script) = (with_secrets(), attempts(commands));
        tollgate.put("work/settings", "MODEL=small\n");
        let flags = ["run", "--isolation", isolation, "--report", "report.json", "--env-file", "settings"];
        let command = tollgate
            .unprivileged(&[&flags[..], &["--write", "../home", "--", "bash", "-c", &script]].concat());
        Process::spawn(command).finish().await.stdout
    };

    assert_eq!(tried("required", &commands).await, "tried\n");
    for command in commands {
        assert_eq!(
            tried("off", &[command]).await,
            format!("{command}\ntried\n"),
            "only isolation may stop it"
        );
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_keys_of_the_listeners_are_hidden() {
    let tollgate = Tollgate::new(
        "proxy.tls = { cert_file = 'work/tls.crt', key_file = 'work/proxy.key' }
         admin.tls = { cert_file = 'work/tls.crt', key_file = 'work/admin.key' }",
    );
    ["work/tls.crt", "work/proxy.key", "work/admin.key"].iter().for_each(|path| tollgate.put(path, KEY));
    let script = attempts(&["cat proxy.key", "cat admin.key", "echo >>tls.crt"]);

    assert_eq!(tollgate.isolated_output(&[], &format!("test -s tls.crt && {script}")).await, "tried\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn no_mask_can_be_taken_off() {
    let tollgate = with_secrets();
    let script = attempts(&[
        "umount ../state",
        "umount -l keys/a",
        "umount /tmp",
        "mount -o remount,rw,bind ~/print-key",
        "unshare -Urm umount ../state",
        "unshare -Urm umount -l keys/a",
        "unshare -Urm mount -o remount,rw,bind ~/print-key",
        "mkdir bare; unshare -Urm mount --bind keys bare",
        "unshare -Urm grep -q real keys/a",
        "unshare -Urm grep -q SQLite ../state/tollgate.db",
        "ls /proc/1/root/",
        "readlink /proc/1/fd/0",
    ]);

    assert_eq!(
        tollgate.isolated_output(&["--write", "../home"], &format!("unshare -Urm true && {script}")).await,
        "tried\n"
    );
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_file_named_on_the_command_line_stays_hidden() {
    let tollgate = with_secrets();
    for path in ["state/store.key", "work/keys/a", "home/.aws/credentials"] {
        let path = tollgate.path(path).display().to_string();
        let command = tollgate.unprivileged(&["run", "--isolation", "required", "--", "cat", &path]);
        assert_eq!(Process::spawn(command).finish().await.assert_code(1).stdout, "");
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_mount_in_a_read_only_directory_is_read_only_whatever_its_name() {
    let tollgate = Tollgate::new("isolation.read_only = 'work/data'");
    let outside = r#"for name in plain 'a b' 'a\011b' 'a\\b' 'a\377b'; do
            point=data/$(printf "$name"); mkdir -p "$point" && mount -t tmpfs none "$point" || exit
        done
        exec "$0" run --isolation required -- sh -c "$1""#;
    let inside = r#"for point in data/*; do touch "$point/new" && echo wrote || echo refused; done"#;
    let binary = tollgate.binary.to_str().unwrap();
    let command = tollgate.other_command("unshare", &["-Urm", "sh", "-c", outside, binary, inside]);

    assert_eq!(Process::spawn(command).finish().await.assert_success().stdout, "refused\n".repeat(5));
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn in_a_home_that_is_named_credentials_are_hidden_and_start_up_files_are_read_only() {
    let tollgate = Tollgate::new(
        "isolation = { hide = '~/notes', read_only = 'work/.git', expose = '~/.ssh/known_hosts' }",
    );
    for name in [".ssh/id_ed25519", ".netrc", ".cargo/credentials.toml", "notes/diary"] {
        tollgate.put(&format!("home/{name}"), KEY);
    }
    tollgate.put("home/.npmrc", &format!("registry=https://npm.test/\n//npm.test/:_authToken={KEY}\n"));
    tollgate.put("home/.ssh/known_hosts", "hosts\n");
    tollgate.put("home/dotfiles/bashrc", &format!("export MY_TOKEN={KEY}\n"));
    tollgate.put("work/.git/config", "");
    symlink("dotfiles/bashrc", tollgate.path("home/.bashrc")).unwrap();
    let script = attempts(&[
        "grep -Rs real-key ~ | grep .",
        "echo >>~/.bashrc",
        "rm ~/.bashrc",
        "mv ~/dotfiles ~/elsewhere",
        "mv ~/.cargo ~/elsewhere",
        "touch .git/hook",
    ]);

    let output = tollgate
        .isolated_output(&["--write", "../home"], &format!("cat ~/.ssh/known_hosts ~/.npmrc; {script}"))
        .await;

    assert_eq!(output, "hosts\nregistry=https://npm.test/\ntried\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn tmp_is_private_but_for_the_working_directory_and_the_command() {
    let tollgate = Tollgate::new("");
    tollgate.put("venv/bin/agent", "#!/bin/bash\n. \"${0%/bin/*}/lib/code\"");
    tollgate.put(
        "venv/lib/code",
        "cat \"${1%/*}/module\"; ls ..; echo kept >result; echo lost >../stray; ls -A /run",
    );
    tollgate.put("project/main.py", "");
    tollgate.put("project/module", "module\n");
    tollgate.put("other/file", "");
    let [agent, script] =
        ["venv/bin/agent", "project/main.py"].map(|it| tollgate.path(it).display().to_string());

    let command = tollgate.unprivileged(&["run", "--isolation", "required", "--", &agent, &script]);
    let output = Process::spawn(command).finish().await.assert_success().stdout;

    assert_eq!(output, "module\nbin\nhome\nproject\nvenv\nwork\ntollgate\ntollgate-nss\n");
    assert_eq!(tollgate.text_of("work/result"), "kept\n");
    assert!(!tollgate.path("stray").exists());
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_file_that_is_replaced_from_outside_is_covered_again_and_not_followed() {
    let mut tollgate = with_secrets();
    let script = "echo ready; read; while grep -qs . keys/a late; do sleep 0.1; done; echo covered";
    let mut run = tollgate.isolated(&[], script);
    run.stdout.wait_for("ready").await;

    fs::write(tollgate.path("work/keys/new"), "rotated-key-0123456789").unwrap();
    fs::rename(tollgate.path("work/keys/new"), tollgate.path("work/keys/a")).unwrap();
    tollgate.put("work/late", KEY);
    tollgate.configure(ALLOW_API);
    run.stderr.wait_for("no longer followed").await;

    let finished = run.finish().await;
    assert_eq!(finished.stdout, "ready\ncovered\n");
    assert_lacks(finished.stderr, "policy reloaded");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_state_directory_cannot_be_the_project() {
    let tollgate = Tollgate::new("");
    let state = tollgate.path("work").display().to_string();
    let tollgate = tollgate.env("TOLLGATE_STATE_DIR", &state);

    let refused = tollgate.isolated(&[], "echo ran").finish().await.assert_code(125);

    assert_contains(refused.stderr, "holds Tollgate's own state or config; start it in another directory");
    assert_eq!(refused.stdout, "");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_reload_cannot_add_a_secret_file_that_is_not_covered() {
    let mut tollgate = Tollgate::new("");
    let mut run = tollgate.isolated(&[], "echo ready; cat");
    run.stdout.wait_for("ready").await;

    tollgate.configure(WITH_SECRETS);

    assert_contains(run.stderr.wait_for("is not kept from the agent").await, "keeping the old policy");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_login_that_a_variable_has_moved_is_hidden_from_a_run_that_does_not_use_it() {
    for (variable, name) in [("CLAUDE_CONFIG_DIR", ".credentials.json"), ("CODEX_HOME", "auth.json")] {
        let tollgate = Tollgate::new("");
        let moved = tollgate.path("home/moved");
        fs::create_dir(&moved).unwrap();
        fs::write(moved.join(name), KEY).unwrap();
        fs::write(moved.join("other"), "in view").unwrap();
        let tollgate = tollgate.env(variable, moved.to_str().unwrap());

        let script = format!("cat ~/moved/{name} ~/moved/other");
        assert_eq!(
            tollgate
                .run(&["--isolation", "required", "--read", "../home/moved"], &script)
                .finish()
                .await
                .stdout,
            "in view"
        );
    }
}
