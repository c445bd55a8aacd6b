//! git works as it does outside, and no cover gets into history.

use base64::prelude::*;

use super::USERS;
use crate::support::*;

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_usual_commands_work_and_leave_the_repository_as_they_would_outside() {
    let script = "set -e; git status --short
        git switch -qc topic; echo 2 >a; git commit -qam second
        git switch -q main; echo 1 >b; git add -A; git commit -qm third
        git switch -q topic; git rebase -q --exec true main
        echo 3 >a; touch c; git stash -qu; git stash pop -q; git commit -qam fourth
        git worktree add -q ../side -b side; git worktree add -q inner -b inner; git -C inner status --short
        git worktree remove inner; git push -qu origin topic; git branch -qm topic renamed; git gc -q; rm c";
    for user in USERS {
        let tollgate = Tollgate::new("");
        ["work/a", "work/.vscode/tasks.json", "work/.envrc"]
            .iter()
            .for_each(|path| tollgate.put(path, "1\n"));
        tollgate.put("work/.gitignore", "remote.git\n");
        tollgate.put("work/.env.test", "SECRET_KEY=only-for-tests\n");
        tollgate.commit_all().await;
        tollgate.put("work/api/.env", "PASSWORD=hunter2\n");
        tollgate.outside("git init -q --bare remote.git; git remote add origin $PWD/remote.git; echo '# mine' >>.git/config").await;

        let finished = tollgate.isolated_as(user, &[], script).finish().await.assert_success();

        assert_eq!(finished.stdout, "");
        assert_lacks(finished.stderr, "warning");
        let look = "git status -sb; git log --format=%s; git log -p --all | grep -c tollgate || grep -c mine .git/config";
        assert_eq!(
            tollgate.outside(look).await,
            "## renamed...origin/topic\n?? api/\nfourth\nsecond\nthird\nfirst\n0\n1\n"
        );
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_tracked_file_with_a_secret_that_is_not_committed_reads_as_committed() {
    let tollgate = Tollgate::new("");
    tollgate.put("work/.env", "API_KEY=changeme\n");
    tollgate.commit_all().await;
    tollgate.put("work/.env", "API_KEY=hunter2\n");

    let script = "cat .env; echo 1 >a; git add a; git stash -q && git stash pop -q && git commit -qam second; git status --short";

    assert_eq!(tollgate.isolated_output(&[], script).await, "API_KEY=changeme\n");
    assert_eq!(tollgate.outside("git show HEAD:.env; cat .env").await, "API_KEY=changeme\nAPI_KEY=hunter2\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_token_in_the_config_becomes_a_stand_in_or_goes() {
    const KEY: &str = "ghs_real0123456789abcdefghijklmnop";
    let origin = Origin::new(Transport::Tls, async |_| respond(200, &[], full(""))).await;
    let config = "rule = [{ action = 'allow', host = 'api.test' }]
        credential = [{ name = 'api', env = 'API_KEY', secret = { env = 'API_KEY' }, host = 'api.test' }]";
    let tollgate = Tollgate::new(config).env("API_KEY", KEY).route("api.test:443", &origin);
    tollgate.commit_all().await;
    let [known, unknown] =
        [KEY, "hunter2"].map(|token| BASE64_STANDARD.encode(format!("x-access-token:{token}")));
    let settings = format!(
        "[remote \"origin\"]\nurl = https://api.test/site.git\n[remote \"other\"]\nurl = https://ci:hunter2@other.test/a.git\n\
         [http \"https://api.test/\"]\nextraheader = AUTHORIZATION: basic {known}\n\
         [http \"https://other.test/\"]\nextraheader = AUTHORIZATION: basic {unknown}\n"
    );
    let before = tollgate.text_of("work/.git/config") + &settings;
    tollgate.put("work/.git/config", &before);

    let script =
        "git ls-remote origin; git remote add mine https://x:$API_KEY@api.test/b.git; cat .git/config";
    let shown = tollgate.isolated_output(&[], script).await;

    [KEY, &known, &unknown, "hunter2"].iter().for_each(|secret| assert_lacks(&shown, secret));
    assert_contains(&shown, "url = https://other.test/a.git");
    assert_eq!(origin.requests()[0].header("authorization").unwrap().split_once(' ').unwrap().1, known);
    let after = tollgate.text_of("work/.git/config");
    assert!(after.starts_with(&before) && !after.contains("tollgate"), "{after}");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn linked_worktrees_are_part_of_the_project_from_either_side() {
    let tollgate = Tollgate::new("");
    tollgate.commit_all().await;
    tollgate.outside("git worktree add -q ../side; git worktree add -q ~/far").await;
    let script = "echo 1 >a && git add a && git commit -qm second && git worktree prune && touch ~/far/b && ! touch ../work/.git/hooks/x";
    let mut command = tollgate.unprivileged(&["run", "--isolation", "required", "--", "sh", "-c", script]);
    command.current_dir(tollgate.path("side"));

    Process::spawn(command).finish().await.assert_success();

    assert_eq!(
        tollgate.outside("git log -1 --format=%s side; git -C ~/far status --short").await,
        "second\n?? b\n"
    );
}
