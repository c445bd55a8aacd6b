//! A version that arises during a run stays off the disk, and no git, inside or outside, takes that for a change.

use super::USERS;
use crate::support::*;

const CONFIG: &str = ".pre-commit-config.yaml";
const COMMIT: &str = "echo x >>a; git add -A; git commit -qam work; git show --format= --name-only";
const LOOK: &str = "grep -rl theirs . --exclude-dir=.git --exclude-dir=remote | LC_ALL=C sort";

/// A clone whose remote has moved on by the commits that `script` makes. The remote's files are removed, since a copy of
/// one would count as the user's.
async fn behind_a_teammate(settings: &str, script: &str) -> Tollgate {
    let tollgate = Tollgate::new("");
    tollgate.put(&format!("work/{CONFIG}"), "1\n2\n3\n4\n5\n");
    ".vscode/tasks.json .vscode/old.json a"
        .split(' ')
        .for_each(|name| tollgate.put(&format!("work/{name}"), "1\n"));
    tollgate.put("work/.gitignore", "remote\n");
    tollgate.commit_all().await;
    let setup = format!(
        "set -e; {settings}
         git clone -q . remote; git remote add origin $PWD/remote; git fetch -q; git branch -qu origin/main
         cd remote; save() {{ git add -A; git commit -qm teammate; }}; {script}
         git rm -rq ."
    );
    tollgate.outside(&setup).await;
    tollgate
}

/// In two commits: a single file, a new one, a new directory, and a change, a new file and a removal in a directory.
fn everything() -> String {
    format!(
        "mkdir -p web/.husky; git rm -q .vscode/old.json; for n in 1 22; do
           echo theirs$n | tee -a {CONFIG} .envrc web/.husky/pre-commit .vscode/tasks.json .vscode/new.json >/dev/null
           chmod +x web/.husky/pre-commit; save
         done"
    )
}

const SET_ASIDE: &str = "./.envrc.held\n./.pre-commit-config.yaml.held\n./.vscode/new.json.held\n\
                         ./.vscode/tasks.json.held\n./web/.husky/pre-commit.held\n";

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn no_commit_reverts_what_was_pulled_in_the_run_after_it_or_in_the_next() {
    for (user, settings, update) in [
        (USERS[0], "", "git pull -q --no-rebase --no-edit"),
        (USERS[1], "git update-index --index-version 4", "git pull -q --rebase"),
        (USERS[0], "git config index.threads 2", "git fetch -q; git cherry-pick ..origin/main >/dev/null"),
    ] {
        let tollgate = behind_a_teammate(settings, &everything()).await;
        let there_and_back = "git checkout -q HEAD~2; git checkout -q main; git status --short";
        let script = format!("set -e; {COMMIT}; {update}; git status --short; {COMMIT}; {there_and_back}");

        let finished = tollgate.isolated_as(user, &[], &script).finish().await.assert_success();

        assert_eq!(finished.stdout, "a\na\n", "{}", finished.stderr);
        assert_contains(
            finished.stderr,
            "git has the version that was set aside, and shows no change: .envrc",
        );
        let outside =
            format!("git status --short; git stash -q; {COMMIT}; echo x >>a; git commit -qm more .; {LOOK}");
        assert_eq!(tollgate.outside(&outside).await, format!("a\n{SET_ASIDE}"));

        let script = format!(
            "set -e; git status --short; {COMMIT}; git checkout -q origin/main~; git checkout -q main"
        );
        assert_eq!(tollgate.isolated_as(user, &[], &script).finish().await.assert_success().stdout, "a\n");
        let outside = format!(
            "git fsck --no-dangling; git status --short; git diff --name-only origin/main HEAD; {LOOK}"
        );
        assert_eq!(tollgate.outside(&outside).await, format!("a\n{SET_ASIDE}"));
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_users_git_sees_no_change_during_the_run_and_a_killed_run_is_made_up_for() {
    let tollgate = behind_a_teammate("", &everything()).await;
    let mut run = tollgate.isolated_as(USERS[0], &[], "git pull -q; echo ready; cat");
    run.stdout.wait_for("ready").await;

    let wait = "for n in $(seq 3000); do git --no-optional-locks status -suno | grep -q . || break; sleep 0.01; done";
    assert_eq!(tollgate.outside(&format!("{wait}; git --no-optional-locks status -suno; {LOOK}")).await, "");
    run.signal(rustix::process::Signal::KILL);
    run.finish().await;

    let script = "echo x >>a; git commit -qam work; git show --format= --name-only";
    assert_eq!(tollgate.isolated_as(USERS[0], &[], script).finish().await.assert_success().stdout, "a\n");
    assert_eq!(tollgate.outside(&format!("git status -suno; {LOOK}")).await, SET_ASIDE);
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_version_that_the_user_accepts_is_an_ordinary_file_again() {
    let tollgate = behind_a_teammate("", &everything()).await;
    tollgate.isolated_as(USERS[0], &[], "git pull -q").finish().await.assert_success();

    tollgate.outside("for held in $(find . -name '*.held'); do mv $held ${held%.held}; done").await;
    let advice = format!(
        "for name in {CONFIG} web/.husky/pre-commit; do
           git update-index --no-skip-worktree $name && git add $name; git status --short $name
         done"
    );
    assert_eq!(tollgate.outside(&advice).await, "");
    let finished = tollgate.isolated_as(USERS[0], &[], "git status --short").finish().await.assert_success();

    assert_eq!(finished.stdout, "");
    assert_lacks(finished.stderr, "set aside");
    let edit = format!("echo mine | tee -a .envrc {CONFIG} >/dev/null; git status --short");
    assert_eq!(tollgate.outside(&edit).await, format!(" M .envrc\n M {CONFIG}\n"));
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_users_own_pull_and_an_undo_work_afterwards() {
    let tollgate = behind_a_teammate("", &everything()).await;
    tollgate.isolated_as(USERS[0], &[], "git pull -q").finish().await.assert_success();
    Process::spawn(tollgate.command(&["undo", "last", "--yes"])).finish().await.assert_success();
    assert_eq!(tollgate.outside(&format!("git status -s; git rev-list --count HEAD; {LOOK}")).await, "1\n");

    tollgate.isolated_as(USERS[0], &[], "git pull -q").finish().await.assert_success();

    let pull = format!(
        "(cd remote; git reset -q --hard; echo third >{CONFIG}; git commit -qam third); git pull -q; git status --short; cat {CONFIG}"
    );
    assert_eq!(tollgate.outside(&pull).await, "third\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_users_uncommitted_change_survives_a_pull() {
    let tollgate = behind_a_teammate("", &format!("echo theirs >>{CONFIG}; save")).await;
    tollgate.outside(&format!("sed -i s/1/mine/ {CONFIG}")).await;

    let script = "git pull -q --rebase --autostash >/dev/null && git diff | grep '^[-+][^-+]'";

    assert_eq!(
        tollgate.isolated_as(USERS[0], &[], script).finish().await.assert_success().stdout,
        "-1\n+mine\n"
    );
    assert_eq!(tollgate.text_of(&format!("work/{CONFIG}.held")), "mine\n2\n3\n4\n5\ntheirs\n");
    assert_eq!(tollgate.text_of(&format!("work/{CONFIG}")), "mine\n2\n3\n4\n5\n");
    assert_eq!(tollgate.outside("git status --short").await, format!(" M {CONFIG}\n"));
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_name_that_the_user_is_told_to_accept_has_the_newest_version() {
    let tollgate = behind_a_teammate("", &format!("echo second >{CONFIG}; save")).await;
    tollgate.isolated_as(USERS[0], &[], "git pull -q").finish().await.assert_success();
    let third =
        format!("cd remote; git reset -q --hard; echo third >{CONFIG}; git commit -qam third; git rm -rq .");
    tollgate.outside(&third).await;

    tollgate.isolated_as(USERS[0], &[], "git pull -q").finish().await.assert_success();

    assert_eq!(tollgate.outside(&format!("cat {CONFIG}.held {CONFIG}.held2")).await, "third\nsecond\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_conflict_is_not_lost_and_a_later_run_can_resolve_or_abort_it() {
    let resolve = format!(
        "! git add -A 2>/tmp/why && echo both >$(grep -o '/run/[^,]*' /tmp/why) && git commit -qam merged
         git show HEAD:{CONFIG}; git status --short"
    );
    let abort = format!("git merge --abort && git status --short && tail -1 {CONFIG}");
    for (then, expected) in [(resolve, "both\n"), (abort, "mine\n")] {
        let tollgate = behind_a_teammate("", &everything()).await;
        tollgate.outside(&format!("echo mine >>{CONFIG}; git commit -qam mine")).await;
        tollgate.isolated_as(USERS[0], &[], "! git pull -q --no-rebase").finish().await.assert_success();

        let finished = tollgate.isolated_as(USERS[0], &[], &then).finish().await.assert_success();

        assert_eq!(finished.stdout, expected, "{}", finished.stderr);
        assert_eq!(tollgate.outside(&format!("git status --short; tail -1 {CONFIG}")).await, "mine\n");
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_agents_own_commit_stays_in_git_and_off_the_disk() {
    let elsewhere = format!(
        "git worktree add -q /tmp/side -b side; (cd /tmp/side; echo theirs | tee {CONFIG} .envrc >/dev/null
         git add -A; git commit -qm own); git merge -q side"
    );
    let staged = format!(
        "git update-index --cacheinfo 100755,$(echo theirs | git hash-object -w --stdin),{CONFIG}; git commit -qm own"
    );
    // Without a remote the file is read-only.
    for (setup, own) in [("", elsewhere), ("git remote remove origin", staged)] {
        let tollgate = behind_a_teammate("", "").await;
        tollgate.outside(setup).await;

        let script =
            format!("set -e; {own}; git status --short; {COMMIT}; git archive HEAD | tar xO {CONFIG}");
        let finished = tollgate.isolated_as(USERS[0], &[], &script).finish().await.assert_success();

        assert_eq!(finished.stdout, "a\ntheirs\n", "{}", finished.stderr);
        let outside =
            format!("git status --short; {COMMIT}; head -qn1 {CONFIG} {CONFIG}.held; test ! -e .envrc");
        assert_eq!(tollgate.outside(&outside).await, "a\n1\ntheirs\n");
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_agent_gains_nothing_by_turning_the_filter_off_or_removing_the_file() {
    let tollgate = behind_a_teammate("", &format!("echo theirs | tee {CONFIG} .envrc; save")).await;

    for script in ["git -c core.attributesFile=/dev/null pull -q".into(), format!("rm {CONFIG}")] {
        tollgate.isolated_as(USERS[0], &[], &script).finish().await.assert_success();

        let look = format!("git status --short; head -1 {CONFIG}; {LOOK}");
        assert_eq!(tollgate.outside(&look).await, format!("1\n./.envrc.held\n./{CONFIG}.held\n"));
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_users_global_attributes_and_own_flags_stay() {
    let tollgate =
        behind_a_teammate("git update-index --skip-worktree .vscode/tasks.json", "echo theirs >.envrc; save")
            .await;
    tollgate.put("attributes", "a mine\n");
    tollgate.outside("git config --global core.attributesFile $PWD/../attributes").await;

    let mut run = tollgate.isolated_as(USERS[0], &[], "git pull -q; git check-attr mine a");

    assert_eq!(run.finish().await.assert_success().stdout, "a: mine: set\n");
    assert_eq!(tollgate.outside("git ls-files -v | grep -v ^H").await, "S .envrc\nS .vscode/tasks.json\n");
    assert_lacks(tollgate.text_of("work/.git/config"), "filter");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_pull_that_turns_a_hook_on_is_held_too() {
    let tollgate = behind_a_teammate(
        "chmod -x .vscode/*; git commit -qam off",
        "chmod +x .vscode/*; echo theirs >.vscode/tasks.json; save",
    )
    .await;

    for script in ["git pull -q", "true"] {
        let mut run = tollgate.isolated_as(USERS[0], &[], &format!("{script}; {COMMIT}"));

        assert_eq!(run.finish().await.assert_success().stdout, "a\n");
        let look = format!("git status --short; {COMMIT}; find .vscode -name '*.json' -perm /111");
        assert_eq!(tollgate.outside(&look).await, "a\n");
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn it_works_in_a_repository_that_uses_sha256_and_in_one_that_the_agent_clones() {
    let settings = "rm -rf .git; git init -q --object-format=sha256; git add -A; git commit -qm first";
    let tollgate = behind_a_teammate(settings, &everything()).await;

    let script = "git pull -q; git clone -q remote remote/clone";
    tollgate.isolated_as(USERS[0], &[], script).finish().await.assert_success();

    let look = "git status --short; cd remote/clone; git status --short; test ! -e .envrc; cat .envrc.held";
    assert_eq!(tollgate.outside(look).await, "theirs1\ntheirs22\n");
}
