//! Real clients, configured by nothing but the environment that `run` gives them.

use std::path::PathBuf;

use http::{HeaderMap, Response};
use tokio::process::Command;

use crate::support::*;

const KEY: &str = "real-token-0123456789abcdef";

/// Allows `api.test`, with a key for it whose stand-in is in `API_TOKEN`.
fn with_key(origin: &Origin) -> Tollgate {
    let credential = "{ name = 'api', env = 'API_TOKEN', secret.env = 'API_TOKEN', host = 'api.test' }";
    let rules = "rule = [
        { name = 'main', action = 'ask', tool = 'git.push', when = '\"refs/heads/main\" in args.refs' },
        { name = 'no-deletions', action = 'deny', tool = 'git.push', when = 'size(args.deleted) > 0' },
        { name = 'pushes', action = 'allow', tool = 'git.push', when = 'args.repository == \"site\"' },
        { name = 'api', action = 'allow', host = 'api.test' },
    ]";
    Tollgate::new(&format!(
        "policy.default = 'deny'\napprovals.unattended = 'wait'\ncredential = [{credential}]\n{rules}"
    ))
    .route("api.test:443", origin)
    .env("API_TOKEN", KEY)
}

fn assert_saw_the_real_key(origin: &Origin, requests: usize) {
    let keys: Vec<_> = origin.requests().iter().map(|seen| seen.headers["authorization"].clone()).collect();
    assert_eq!(keys, vec![format!("Bearer {KEY}"); requests]);
}

#[tokio::test]
#[ignore = "needs curl"]
async fn curl_works_over_both_http_versions_and_can_read_a_refusal() {
    let (origin, plain) = (Origin::ok().await, Origin::ok_over(Transport::Plain).await);
    let tollgate = with_key(&origin).route("api.test:80", &plain);
    let script = r#"set -e
        show() { curl --silent --show-error --write-out ' %{http_version} %{http_code}\n' "$@"; }
        head -c 3000000 /dev/zero > upload
        show --http1.1 --oauth2-bearer "$API_TOKEN" --upload-file upload https://api.test/
        show --http2 --oauth2-bearer "$API_TOKEN" --upload-file upload https://api.test/
        show http://api.test/
        show https://other.test/"#;

    let output = tollgate.run(&[], script).finish().await.assert_success().stdout;

    assert!(output.starts_with("ok 1.1 200\nok 2 200\nok 1.1 200\n"), "{output}");
    assert!(output.contains("policy_denied") && output.ends_with(" 403\n"), "{output}");
    assert_saw_the_real_key(&origin, 2);
    assert!(origin.requests().iter().all(|seen| seen.body.len() == 3_000_000));
}

#[tokio::test]
#[ignore = "needs Node 22.21 or later"]
async fn nodes_fetch_and_https_module_work() {
    let (origin, plain) = (Origin::ok().await, Origin::ok_over(Transport::Plain).await);
    let tollgate = with_key(&origin).route("api.test:80", &plain);

    let finished = tollgate.run_client(&[], &tool("runtimes", "node"), "fetch.mjs").finish().await;

    assert_eq!(finished.assert_success().stdout, "200 ok\n200 ok\n403 policy_denied\n200 ok\n");
    assert_saw_the_real_key(&origin, 2);
}

#[tokio::test]
#[ignore = "needs Python 3.13"]
async fn certificates_pass_pythons_strict_checks() {
    let origin = Origin::ok().await;
    let long = format!("{0}.{0}.test", "x".repeat(60));
    let tollgate = Tollgate::new(&format!(
        "rule = [{{ name = 'all', action = 'allow', host = ['*.test', '{}'], internal = true }}]",
        origin.address
    ))
    .route("api.test:443", &origin)
    .route(&format!("{long}:443"), &origin)
    .env("HOSTS", &format!("api.test {long} {}", origin.address));

    let finished = tollgate.run_client(&[], &tool("runtimes", "python"), "strict_tls.py").finish().await;

    assert_eq!(finished.assert_success().stdout, "ok\nok\nok\n");
}

#[tokio::test]
#[ignore = "needs Python and grpcio"]
async fn grpc_streams_both_ways_and_reads_its_status_from_the_trailers() {
    let origin = Origin::streaming(Transport::Tls, async |request| {
        let status = if request.uri().path().ends_with("Missing") { 5 } else { 0 };
        let mut messages = request.into_body();
        let body = scripted(async move |feed| {
            while let Some(Ok(frame)) = http_body_util::BodyExt::frame(&mut messages).await {
                feed.send(frame.into_data().unwrap()).await;
            }
            feed.finish_with(HeaderMap::from_iter([("grpc-status".parse().unwrap(), status.into())])).await;
        });
        respond(200, &[("content-type", "application/grpc")], body)
    })
    .await;

    let finished = with_key(&origin).run_client(&[], &tool("sdks", "python"), "grpc_echo.py").finish().await;

    assert_eq!(finished.assert_success().stdout, "hello\none\ntwo\nNOT_FOUND\n");
}

/// Serves the repositories under `root` with `git http-backend`, to those who have the real key.
async fn git_backend(root: PathBuf, seen: Seen) -> Response<Body> {
    if seen.header("authorization") != Some(&basic(&format!("git:{KEY}"))) {
        return respond(401, &[("www-authenticate", "Basic realm=\"git\"")], full(""));
    }
    git_http_backend(root, seen).await
}

pub async fn git_http_backend(root: PathBuf, seen: Seen) -> Response<Body> {
    let (path, query) = seen.target.split_once('?').unwrap_or((&seen.target, ""));
    let upload = root.join("request-body");
    std::fs::write(&upload, &seen.body).unwrap();
    let header = |name| seen.header(name).unwrap_or_default();
    let output = Command::new("git")
        .arg("http-backend")
        .env("GIT_PROJECT_ROOT", &root)
        .envs([("GIT_HTTP_EXPORT_ALL", "1"), ("REMOTE_USER", "git"), ("REQUEST_METHOD", &seen.method)])
        .envs([("PATH_INFO", path), ("QUERY_STRING", query), ("CONTENT_TYPE", header("content-type"))])
        .envs([
            ("HTTP_CONTENT_ENCODING", header("content-encoding")),
            ("GIT_PROTOCOL", header("git-protocol")),
        ])
        .stdin(std::fs::File::open(upload).unwrap())
        .output();
    let mut head = output.await.unwrap().stdout;
    let body = head.split_off(memchr::memmem::find(&head, b"\r\n\r\n").unwrap() + 4);
    let head = String::from_utf8(head).unwrap();
    respond(200, &Vec::from_iter(head.lines().filter_map(|line| line.split_once(": "))), full(body))
}

async fn git_server(transport: Transport) -> (Origin, tempfile::TempDir) {
    let repositories = tempfile::tempdir().unwrap();
    let root = repositories.path().to_owned();
    let mut init = Command::new("git");
    init.args(["init", "--bare", "--initial-branch=work", "site.git"]).current_dir(&root);
    Process::spawn(init).finish().await.assert_success();
    let origin = Origin::new(transport, move |seen| git_backend(root.clone(), seen)).await;
    (origin, repositories)
}

#[tokio::test]
#[ignore = "needs git"]
async fn git_clones_and_pushes_with_only_a_stand_in() {
    for transport in [Transport::Tls, Transport::TlsHttp1Only] {
        let (origin, _repositories) = git_server(transport).await;
        // Above a megabyte, git sends the pack in chunks.
        let script = r#"set -e
            url=https://git:$API_TOKEN@api.test/site.git
            git clone --quiet "$url" first
            head -c 5000000 /dev/urandom > first/blob
            git -C first add blob
            git -C first -c user.name=Agent -c user.email=agent@api.test commit --quiet --message 'Add a blob'
            git -C first push --quiet origin HEAD:work
            git clone --quiet "$url" second
            cmp first/blob second/blob
            git -C second log --format=%s"#;

        let finished = with_key(&origin).run(&[], script).finish().await;

        assert_eq!(finished.assert_success().stdout, "Add a blob\n");
    }
}

#[tokio::test]
#[ignore = "needs git"]
async fn a_push_to_a_feature_branch_passes_and_one_to_main_is_held() {
    let (origin, repositories) = git_server(Transport::Tls).await;
    let has_main = || repositories.path().join("site.git/refs/heads/main").exists();
    let script = r#"set -e
        git clone --quiet https://git:$API_TOKEN@api.test/site.git && cd site
        commit() { head -c 3000000 /dev/urandom > blob; git add blob; git -c user.name=A -c user.email=a@api.test commit -qm blob; }
        commit; git push --quiet origin HEAD:refs/heads/feature && echo feature pushed
        git push origin :feature || echo deletion refused
        commit; git push origin HEAD:refs/heads/main || echo main refused
        git push --quiet origin HEAD:refs/heads/main && echo main pushed"#;
    let tollgate = with_key(&origin);
    let mut agent = tollgate.run(&[], script);

    for step in ["feature pushed", "deletion refused"] {
        agent.stdout.wait_for(step).await;
    }
    let first = tollgate.pending_approval().await;
    assert_contains(
        tollgate.approvals().await[0]["summary"].as_str().unwrap(),
        "Push refs/heads/main to site on api.test",
    );
    tollgate.cli(&["approvals", "deny", &first, "--reason", "open a pull request"]).await.assert_success();
    let second = tollgate.pending_approval().await;
    assert!(!has_main());
    tollgate.approve(&second).await;

    let finished = agent.finish().await.assert_success();
    assert_eq!(finished.stdout, "feature pushed\ndeletion refused\nmain refused\nmain pushed\n");
    assert_contains(&finished.stderr, "[remote rejected] HEAD -> main (Tollgate: A person denied");
    assert_contains(&finished.stderr, "open a pull request");
    assert!(has_main());
}
