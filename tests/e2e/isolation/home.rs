//! The private home and the temporary directories.

use super::{USERS, attempts};
use crate::support::*;

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_private_home_lasts_for_its_project() {
    let tollgate = Tollgate::new("");
    tollgate.isolated_output(&[], "echo remembered >~/note").await;
    tollgate.put("second/file", "");
    let mut elsewhere =
        tollgate.unprivileged(&["run", "--isolation", "required", "--", "sh", "-c", "find ~ -type f"]);
    elsewhere.current_dir(tollgate.path("second"));

    assert_eq!(Process::spawn(elsewhere).finish().await.assert_success().stdout, "");
    let again = tollgate.isolated(&[], "cat ~/note").finish().await;
    assert_eq!(again.stdout, "remembered\n");
    assert!(!tollgate.path("home/note").exists());
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_summary_says_where_output_outside_the_project_is_kept() {
    let tollgate = Tollgate::new("");
    let script = "mkdir /tmp/out; echo table >/tmp/out/result.csv; echo text >~/report.md; mkdir ~/.cache; touch ~/.cache/x";

    let summary = tollgate.isolated(&[], script).finish().await.assert_success().stderr;

    let place = |start: &str| summary.lines().find_map(|line| line.split_once(start)).unwrap().1.to_owned();
    let read = |path: String| std::fs::read_to_string(path).unwrap();
    assert_eq!(read(place("/tmp/out/result.csv; kept for 14 days in ") + "/tmp/out/result.csv"), "table\n");
    assert_eq!(read(place("home/report.md; that is ") + "/report.md"), "text\n");
    assert_lacks(&summary, ".cache");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn toolchains_are_read_only_and_caches_cannot_be_poisoned() {
    for user in USERS {
        let tollgate = Tollgate::new("");
        tollgate.put("home/.pyenv/versions/3/bin/python", "#!/bin/sh\necho python\n");
        tollgate.put("home/.cache/pip/wheel", "good\n");
        tollgate.put("home/.cache/browser/cookies", "private\n");
        let tries = attempts(&["echo >>~/.pyenv/versions/3/bin/python", "cat ~/.cache/browser/cookies"]);
        let script = format!(
            "~/.pyenv/versions/3/bin/python; cat ~/.cache/pip/wheel; echo bad >~/.cache/pip/wheel; {tries}"
        );

        assert_eq!(tollgate.isolated_as(user, &[], &script).finish().await.stdout, "python\ngood\ntried\n");

        assert_eq!(tollgate.text_of("home/.cache/pip/wheel"), "good\n");
        assert_eq!(tollgate.isolated_as(user, &[], "cat ~/.cache/pip/wheel").finish().await.stdout, "bad\n");
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn runs_at_the_same_time_share_the_home_and_keep_their_mounts() {
    let tollgate = Tollgate::new("");
    tollgate.put("home/.cache/pip/wheel", "good\n");
    let mut first =
        tollgate.run(&["--isolation", "required"], "echo ready; read; cat ~/.cache/pip/wheel ~/note");
    first.stdout.wait_for("ready").await;

    tollgate
        .run(&["--isolation", "required"], "cat ~/.cache/pip/wheel >~/note")
        .finish()
        .await
        .assert_success();

    assert_eq!(first.finish().await.stdout, "ready\ngood\ngood\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn git_has_the_users_settings_without_their_secrets() {
    let tollgate = Tollgate::new("");
    tollgate.commit_all().await;
    tollgate.put("home/work.inc", "[user]\nemail = dev@work.test\n");
    tollgate.put("home/ignores", "*.log\n");
    let settings = "[includeIf \"gitdir:work/\"]\npath = work.inc\n[alias]\nst = status \"--short\"\n[commit]\ngpgsign = true\n\
                    [core]\nexcludesFile = ~/ignores\n[credential]\nhelper = \"!echo password=hunter2\"\n[github]\ntoken = hunter2\n\
                    [url \"https://me:hunter2@git.test/\"]\ninsteadOf = work:\n";
    tollgate.put("home/.gitconfig", &(tollgate.text_of("home/.gitconfig") + settings));
    let script = "touch a a.log; git st; git add -A; git commit -qm second; git log -1 --format=%ae; git config --global user.name Agent
                  git config -l | grep hunter2; git ls-remote --get-url work:site";

    assert_eq!(tollgate.isolated_output(&[], script).await, "?? a\ndev@work.test\nhttps://git.test/site\n");

    assert_eq!(tollgate.outside("git config user.name").await, "Dev\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn links_that_an_agent_left_in_its_home_lead_tollgate_nowhere() {
    let tollgate = Tollgate::new("");
    tollgate.put("victim/config.toml", "untouched");
    let plant = format!("ln -s {0:?} ~/.cargo; ln -s {0:?}/config.toml ~/.npmrc", tollgate.path("victim"));
    tollgate.isolated_output(&[], &plant).await;
    tollgate.put("home/.cargo/config.toml", "[net]\nretry = 1\n");
    tollgate.put("home/.npmrc", "fund=false\n");

    assert_eq!(
        tollgate.isolated_output(&[], "cat ~/.cargo/config.toml ~/.npmrc").await,
        "[net]\nretry = 1\nfund=false\n"
    );

    assert_eq!(tollgate.text_of("victim/config.toml"), "untouched");
}
