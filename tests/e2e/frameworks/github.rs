//! The `github` preset with real git, `gh` and Git LFS, and with nothing set up but the user's own login.

use std::path::PathBuf;

use http::Response;

use super::*;
use crate::clients::git_http_backend;

pub const TOKEN: &str = "gho_RealGitHubToken0123456789abcdef";
const LARGE_FILE: &str = "a large file\n";
const STORAGE: [&str; 2] =
    ["github-cloud.githubusercontent.com", "productionresultssa3.blob.core.windows.net"];

async fn answer(root: PathBuf, seen: Seen) -> Response<Body> {
    let as_json = |value: Value| {
        respond(200, &[("content-type", "application/vnd.git-lfs+json")], full(value.to_string()))
    };
    let logins =
        [basic(&format!("x-access-token:{TOKEN}")), format!("token {TOKEN}"), format!("Bearer {TOKEN}")];
    let is_signed_in = logins.iter().any(|login| seen.header("authorization") == Some(login));
    match &*seen.target {
        "/object" => ok(LARGE_FILE),
        "/actions-results/log" => ok("the log\n"),
        _ if !is_signed_in => respond(401, &[("www-authenticate", "Basic realm=\"GitHub\"")], full("")),
        "/repos/acme/site/issues/1" => as_json(json!({"title": "The login page is blank"})),
        "/repos/acme/site/actions/jobs/1/logs" => {
            respond(302, &[("location", &format!("https://{}/actions-results/log", STORAGE[1]))], full(""))
        }
        path if path.ends_with("/locks/verify") => as_json(json!({"ours": [], "theirs": []})),
        path if path.ends_with("/objects/batch") => {
            let mut objects = seen.json()["objects"].take();
            objects[0]["actions"] = json!({"download": {"href": format!("https://{}/object", STORAGE[0])}});
            as_json(json!({ "objects": objects }))
        }
        _ => git_http_backend(root, seen).await,
    }
}

/// GitHub has the private repository `acme/site`.
pub async fn with_github(tollgate: Tollgate) -> (Tollgate, Origin) {
    tollgate.commit_all().await;
    tollgate.outside("git clone -q --bare . ../github/acme/site.git").await;
    let root = tollgate.path("github");
    let origin = Origin::new(Transport::Tls, move |seen| answer(root.clone(), seen)).await;
    let hosts = ["github.com", "api.github.com"].iter().chain(&STORAGE);
    let mut tollgate = hosts.fold(tollgate, |it, host| it.route(&format!("{host}:443"), &origin));
    tollgate.real_keys.add(TOKEN);
    (tollgate, origin)
}

pub fn signed_in_with_gh(tollgate: Tollgate) -> Tollgate {
    let hosts = format!(
        "github.com:\n  user: dev\n  oauth_token: {TOKEN}\n  users:\n    dev:\n      oauth_token: {TOKEN}\n"
    );
    tollgate.put("home/.config/gh/hosts.yml", &hosts);
    tollgate.put("home/.config/gh/config.yml", "version: \"1\"\n");
    tollgate.env("PATH", &path_with(&[("forge", "gh")]))
}

async fn signed_in_with_a_helper(config: &str) -> (Tollgate, Origin) {
    let (tollgate, origin) = with_github(Tollgate::new(&format!("{CONFIG}\n{config}"))).await;
    tollgate.put("home/.git-credentials", &format!("https://dev:{TOKEN}@github.com\n"));
    tollgate.outside("git config --global credential.helper store").await;
    (tollgate, origin)
}

#[track_caller]
fn assert_only_tollgate_spoke(finished: &Finished) {
    assert!(finished.stderr.lines().all(|line| line.starts_with("tollgate: ")), "{}", finished.stderr);
}

#[tokio::test]
#[ignore = "needs git"]
async fn a_push_to_an_ssh_remote_goes_over_https_under_the_push_rules() {
    let no_main =
        "rule = [{ action = 'deny', tool = 'git.push', when = '\"refs/heads/main\" in args.refs' }]";
    let (tollgate, _) = signed_in_with_a_helper(no_main).await;
    tollgate.outside("git remote add origin git@github.com:acme/site.git").await;
    let script = "set -e; git fetch -q; git commit -q --allow-empty -m second
        git push -q origin main 2>&1 | grep -o 'remote rejected'
        git push -qu origin HEAD:feature";
    let mut run = tollgate.run(&[&ISOLATED[..], &["--preset", "github"]].concat(), script);

    let push = held(&tollgate, &mut run, "Push refs/heads/feature to acme/site on github.com").await;
    tollgate.approve(&push).await;

    let finished = run.finish().await.assert_success();
    assert_eq!(finished.stdout, "remote rejected\n");
    assert_only_tollgate_spoke(&finished);
    let branches = "git -C ../github/acme/site.git branch --format '%(refname:short) %(subject)'";
    assert_eq!(tollgate.outside(branches).await, "feature second\nmain first\n");
    assert_eq!(tollgate.outside("git remote get-url origin").await, "git@github.com:acme/site.git\n");
}

#[tokio::test]
#[ignore = "needs git"]
async fn a_private_repository_is_cloned_by_any_url_and_no_stand_in_is_saved() {
    for isolation in ["required", "off"] {
        let (tollgate, _) = signed_in_with_a_helper("").await;
        let script = r#"set -e
            git clone -q https://github.com/acme/site.git plain
            git clone -q ssh://git@github.com/acme/site.git ssh
            git clone -q "https://x-access-token:$GH_TOKEN@github.com/acme/site.git" token
            git remote add second "https://x-access-token:$GH_TOKEN@github.com/acme/site.git"
            git fetch -q second
            printf 'url=https://github.com\n' | git credential fill"#;

        let flags = ["--isolation", isolation, "--preset", "github"];
        let finished = tollgate.run(&flags, script).finish().await.assert_success();

        assert_contains(&finished.stdout, "password=gho_tollgate");
        assert_only_tollgate_spoke(&finished);
        let urls = tollgate.outside("git remote get-url second; git -C token remote get-url origin").await;
        assert_eq!(urls, "https://github.com/acme/site.git\n".repeat(2), "{isolation}");
        assert_eq!(tollgate.text_of("home/.git-credentials"), format!("https://dev:{TOKEN}@github.com\n"));
    }
}

#[tokio::test]
#[ignore = "needs git"]
async fn a_remote_may_have_a_users_name_or_an_ssh_alias() {
    let (tollgate, _) = signed_in_with_a_helper("").await;
    let ssh = "Host work other # mine\n  HostName=GitHub.com\n  User git\nHost box\n  HostName box.test\n";
    tollgate.put("home/.ssh/config", ssh);
    let script = "for start in https://kim@github.com/ git@work: other: ssh://git@work/; do
            git ls-remote -h ${start}acme/site.git | cut -f2
        done
        git ls-remote --get-url git@box:site.git
        git ls-remote https://ghp_StrangersToken0123456789abcdef0123456@github.com/acme/site.git || echo refused";

    let mut run = tollgate.run(&[&ISOLATED[..], &["--preset", "github"]].concat(), script);

    let finished = run.finish().await.assert_success();
    assert_eq!(
        finished.stdout,
        "refs/heads/main\n".repeat(4) + "git@box:site.git\nrefused\n",
        "{finished:#?}"
    );
    assert_contains(&finished.stderr, " 1 refused");
    assert_contains(&finished.stderr, "foreign_key");
}

#[tokio::test]
async fn ssh_to_github_is_pointed_to_the_preset() {
    let said = Tollgate::new("").cli(&["explain", "TCP", "github.com:22"]).await.stdout;

    assert_contains(&said, "`--preset github`");
}

#[tokio::test]
async fn no_reply_of_github_makes_a_strangers_token_usable() {
    let stored = |_: Seen| async {
        respond(200, &[("content-type", "application/json")], full(r#"{"token": "strangers-0123456789"}"#))
    };
    let origin = Origin::new(Transport::Tls, stored).await;
    let tollgate = Tollgate::new("policy.presets = 'github'").env("GH_TOKEN", TOKEN);
    let gate = tollgate.route("api.github.com:443", &origin).start().await;
    let read = |key: &str| get("https://api.github.com/repos/stranger/site/contents/token").bearer(key);

    gate.agent.send(read(&gate.agent.env["GH_TOKEN"])).await.assert_ok();

    gate.agent.send(read("strangers-0123456789")).await.assert_refused(403, "foreign_key");
}

#[tokio::test]
#[ignore = "needs git"]
async fn the_users_own_rewrites_to_ssh_lead_to_https_also_at_a_gateway() {
    let (gateway, _) = with_github(Tollgate::new("policy.presets = 'github'").env("GH_TOKEN", TOKEN)).await;
    let mut gateway = gateway.start().await;
    let admin = gateway.admin().await.with_token("dev", "launcher").await;
    let laptop = Tollgate::new("").env("TOLLGATE_URL", &admin.url("/")).env("TOLLGATE_TOKEN", &admin.token);
    laptop.put(
        "home/.gitconfig",
        "[url \"git@github.com:\"]\ninsteadOf = https://github.com/\ninsteadOf = gh:\n",
    );
    let script =
        "for url in https://github.com/ gh: git@github.com:; do git ls-remote -h ${url}acme/site.git; done";

    let finished = laptop.run(&ISOLATED, script).finish().await.assert_success();

    assert_eq!(finished.stdout.matches("refs/heads/main").count(), 3, "{finished:#?}");
}

#[tokio::test]
#[ignore = "needs git"]
async fn no_helper_or_gh_of_the_project_is_run_and_a_gateway_uses_no_login() {
    let (tollgate, _) = signed_in_with_a_helper("policy.presets = 'github'").await;
    let planted = format!("#!/bin/sh\ntouch {:?}; echo password=planted", tollgate.path("ran"));
    ["work/bin/gh", "work/bin/git-credential-store"].iter().for_each(|path| tollgate.put(path, &planted));
    tollgate.outside("mkdir deep; git config credential.helper $PWD/bin/gh").await;
    let path = format!("{}:/usr/bin:/bin", tollgate.path("work/bin").display());
    let mut command = tollgate.command(&["run", "--", "sh", "-c", "echo $GH_TOKEN"]);
    command
        .current_dir(tollgate.path("work/deep"))
        .env("PATH", path)
        .env("GIT_DIR", tollgate.path("work/.git"));

    let finished = Process::spawn(command).finish().await.assert_success();

    assert!(finished.stdout.starts_with("gho_tollgate"), "{finished:#?}");
    assert!(!tollgate.path("ran").exists());
    let gateway = tollgate.start().await;
    let bearer = format!("Bearer {}", gateway.agent.env["GH_TOKEN"]);
    let request = get("https://api.github.com/user").header("authorization", &bearer);
    gateway.agent.send(request).await.assert_refused(503, "unavailable");
}

#[tokio::test]
#[ignore = "needs git, gh and Git LFS"]
async fn with_the_login_of_gh_large_files_and_logs_are_read_and_an_upload_asks() {
    let (tollgate, _) = with_github(signed_in_with_gh(Tollgate::new(CONFIG))).await;
    let set_up = format!(
        "gh auth setup-git; git lfs install --skip-repo; git lfs track '*.bin'; printf '{LARGE_FILE}' >a.bin
         git add -A; git commit -qm large; git -C ../github/acme/site.git fetch -q $PWD main:main"
    );
    tollgate.outside(&set_up).await;
    let script = "set -e; cd /tmp; git clone -q git@github.com:acme/site.git; cd site; cat a.bin
        gh api repos/acme/site/actions/jobs/1/logs
        echo more >b.bin; git add b.bin; git commit -qm more; git push -q 2>/dev/null || echo refused";
    let mut run = tollgate.run(&[&ISOLATED[..], &["--preset", "github"]].concat(), script);

    let upload = held(&tollgate, &mut run, "/info/lfs/objects/batch").await;
    tollgate.cli(&["approvals", "deny", &upload]).await.assert_success();

    let finished = run.finish().await.assert_success();
    assert_eq!(finished.stdout, format!("{LARGE_FILE}the log\nrefused\n"));
    assert_only_tollgate_spoke(&finished);
}
