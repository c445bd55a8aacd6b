//! git switches files that run outside between the user's own versions, and no others.

use super::USERS;
use crate::support::*;

const FILES: &str = ".pre-commit-config.yaml .vscode/tasks.json";

/// On `topic`, which `main` has left behind with other versions of the files, and with new ones.
async fn behind_main() -> Tollgate {
    let tollgate = Tollgate::new("");
    FILES.split(' ').for_each(|name| tollgate.put(&format!("work/{name}"), "1\n"));
    tollgate.commit_all().await;
    let setup = format!(
        "git branch topic; mkdir web .vscode/more; seq 2 2000 | tee {FILES} web/.envrc .vscode/more/a.json
         git add -A; git commit -qm second; git switch -q topic; echo 1 >a; git add a; git commit -qm third"
    );
    tollgate.outside(&setup).await;
    tollgate
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn checkout_and_rebase_bring_the_users_other_versions() {
    let script = "set -e; git checkout -q main; echo 1 >b; git add -A; git commit -qam fourth
        git checkout -q topic; cat .vscode/tasks.json; git rebase -q main; git status --short";
    for user in USERS {
        let tollgate = behind_main().await;

        let finished = tollgate.isolated_as(user, &[], script).finish().await.assert_success();

        assert_eq!(finished.stdout, "1\n");
        assert_lacks(finished.stderr, "warning");
        let look = format!(
            "git status --short --ignored; git show --format=%s --name-only main
             tail -qn1 {FILES} web/.envrc .vscode/more/a.json"
        );
        assert_eq!(tollgate.outside(&look).await, "fourth\n\nb\n2000\n2000\n2000\n2000\n");
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_checkout_that_removes_some_is_followed_outside_and_can_be_undone() {
    let tollgate = behind_main().await;
    tollgate.outside("git switch -q main").await;

    tollgate.isolated_as(USERS[0], &[], "git switch -q topic").finish().await.assert_success();

    assert_eq!(tollgate.outside(&format!("git status --short; cat {FILES}")).await, "1\n1\n");
    Process::spawn(tollgate.command(&["undo", "last", "--yes"])).finish().await.assert_success();
    assert_eq!(tollgate.outside("git status -sb").await, "## main\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_users_uncommitted_changes_go_through_a_stash() {
    let tollgate = Tollgate::new("");
    FILES.split(' ').for_each(|name| tollgate.put(&format!("work/{name}"), "1\n"));
    tollgate.commit_all().await;
    tollgate.outside(&format!("echo mine | tee {FILES}")).await;

    let script = format!("git stash -q && cat {FILES} && git stash pop -q");

    assert_eq!(tollgate.isolated_output(&[], &script).await, "1\n1\n");
    assert_eq!(tollgate.outside(&format!("cat {FILES}; find . -name '*.held*'")).await, "mine\nmine\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_agents_own_version_is_set_aside_and_the_users_edit_reaches_it() {
    let tollgate = behind_main().await;
    let script = format!(
        "echo planted | tee {FILES} >/dev/null; echo ready
         for n in $(seq 3000); do cat .vscode/launch.json 2>/dev/null && break; sleep 0.01; done; cat"
    );
    let mut run = tollgate.isolated_as(USERS[0], &[], &script);
    run.stdout.wait_for("ready").await;

    tollgate.put("work/.vscode/launch.json", "mine\n");
    run.stdout.wait_for("mine").await;
    until("the file to be set aside", || tollgate.path("work/.pre-commit-config.yaml.held").exists()).await;
    assert_eq!(tollgate.text_of("work/.vscode/tasks.json"), "1\n");

    assert_contains(run.finish().await.stderr, ".pre-commit-config.yaml.held, .vscode/tasks.json.held");
    let look = format!("cat {FILES} .vscode/tasks.json.held; git status --short");
    assert_eq!(tollgate.outside(&look).await, "1\n1\nplanted\n?? .vscode/launch.json\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_commit_of_an_earlier_run_is_not_the_users_even_if_that_run_was_killed() {
    let plant = "git clone -q . /tmp/other; (cd /tmp/other; echo planted | tee .mcp.json .vscode/tasks.json >/dev/null
        git add -A; git commit -qm planted); git fetch -q /tmp/other topic:planted; echo ready; cat";
    for is_killed in [false, true] {
        let tollgate = behind_main().await;
        let mut first = tollgate.isolated_as(USERS[0], &[], plant);
        first.stdout.wait_for("ready").await;
        if is_killed {
            first.signal(rustix::process::Signal::KILL);
        }
        let summary = first.finish().await.stderr;
        if !is_killed {
            assert_contains(
                summary,
                "git now has changes to files that run outside: .mcp.json, .vscode/tasks.json",
            );
        }

        for script in ["true", "git switch -q planted"] {
            tollgate.isolated_as(USERS[0], &[], script).finish().await.assert_success();
        }

        assert_eq!(tollgate.outside("cat .mcp.json* .vscode/tasks.json*").await, "\n1\n");
        assert_eq!(tollgate.to_review().await, [".mcp.json", ".vscode/tasks.json"]);
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_pull_may_change_a_directory_of_settings_and_no_later_run_reverts_that() {
    let tollgate = Tollgate::new("");
    tollgate.put("work/.claude/commands/test.md", "1\n");
    tollgate.put("work/.gitignore", "remote\n*.local.json\n");
    tollgate.commit_all().await;
    tollgate.put("work/.claude/settings.local.json", r#"{"env": {"API_TOKEN": "hunter2"}}"#);
    let setup = "git clone -q . remote; git remote add origin $PWD/remote; git fetch -q
        cd remote; echo 2 >.claude/commands/test.md; git commit -qam second";
    tollgate.outside(setup).await;

    let pull = "git pull -q --rebase origin main && git status --short && ! grep -rs hunter2 .claude";
    assert_eq!(tollgate.isolated_output(&[], pull).await, "");
    let commit = "echo 1 >a; git add -A; git commit -qam third; git show --format=%s --name-only";
    assert_eq!(tollgate.isolated_output(&[], commit).await, "third\n\na\n");

    assert_eq!(tollgate.outside("cd .claude/commands; ls; cat *").await, "test.md\n1\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn what_a_run_has_staged_or_committed_does_not_become_the_users_by_their_commit() {
    let stage =
        "git update-index --cacheinfo 100644,$(echo planted | git hash-object -w --stdin),.vscode/tasks.json";
    for (script, then) in [
        (stage.to_owned(), "git commit -qm mine"),
        (format!("{stage}; git commit -qm planted"), "git commit -q --amend -m mine"),
        (format!("{stage}; git commit -qm planted"), "rm ../state/versions/????????????"),
    ] {
        let tollgate = behind_main().await;
        let summary = tollgate.isolated_as(USERS[0], &[], &script).finish().await.stderr;
        assert_contains(summary, "git now has changes to files that run outside: .vscode/tasks.json");
        tollgate.outside(then).await;

        tollgate.isolated_as(USERS[0], &[], "git checkout -- .vscode").finish().await.assert_success();

        assert_eq!(tollgate.outside("cat .vscode/tasks.json").await, "1\n");
        assert_eq!(tollgate.to_review().await, [".vscode/tasks.json"]);
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_agent_cannot_undo_an_edit_that_it_never_saw_or_turn_a_hook_on() {
    let tollgate = behind_main().await;
    let script = "echo agent >.vscode/tasks.json; echo ready; until [ -e .vscode/z ]; do sleep 0.01; done; git stash -q";
    let mut run = tollgate.isolated_as(USERS[0], &[], script);
    run.stdout.wait_for("ready").await;
    tollgate.outside("echo mine >.vscode/tasks.json; chmod 644 .vscode/tasks.json; touch .vscode/z").await;
    run.finish().await.assert_success();

    tollgate.isolated_as(USERS[0], &[], "chmod 777 .vscode/tasks.json").finish().await.assert_success();

    assert_eq!(
        tollgate.outside("cat .vscode/tasks.json; find .vscode/tasks.json -perm /113").await,
        "mine\n"
    );
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn git_can_change_them_in_a_repository_with_no_remote_and_one_branch() {
    let tollgate = Tollgate::new("");
    FILES.split(' ').for_each(|name| tollgate.put(&format!("work/{name}"), "1\n"));
    tollgate.commit_all().await;
    tollgate.outside(&format!("echo 2 | tee {FILES}; git commit -qam second")).await;

    let script = "git checkout -q HEAD~ && git status --short && git checkout -q main && git status --short";
    let finished = tollgate.isolated_as(USERS[0], &[], script).finish().await.assert_success();

    assert_eq!(finished.stdout, "");
    assert_lacks(finished.stderr, "unable");
    assert_eq!(tollgate.outside(&format!("git status --short --ignored; cat {FILES}")).await, "2\n2\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_linked_worktree_switches_them_too() {
    let tollgate = behind_main().await;
    tollgate.outside("git worktree add -q ../side -b side").await;

    tollgate.isolated_as(USERS[0], &[], "cd ../side; git rebase -q main").finish().await.assert_success();

    assert_eq!(
        tollgate.outside(&format!("cd ../side; git status --short; tail -qn1 {FILES}")).await,
        "2000\n2000\n"
    );
}
