//! Nothing that an agent writes runs outside unasked.

use super::{USERS, attempts};
use crate::support::*;

/// Defines `plant FILE`, which writes a script that would leave `ran` in the working directory.
const PLANT: &str = r#"plant() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\ntouch %s/ran\n' "$PWD" >"$1"; chmod +x "$1"; }"#;

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn what_exists_and_is_not_tracked_cannot_be_changed() {
    let tries = attempts(&[
        "echo >>.vscode/tasks.json",
        "touch .claude/settings.local.json",
        "echo >>web/.envrc",
        "rm .mcp.json",
        "touch .githooks/pre-push",
        "echo >>scripts/check",
        "echo >>shared.gitconfig",
        "mv scripts other",
        "mv .git other",
        "touch lib/.git/hooks/pre-commit",
    ]);
    for user in USERS {
        let tollgate = Tollgate::new("");
        let files = ".vscode/tasks.json .claude/settings.json web/.envrc .mcp.json .githooks/x scripts/check shared.gitconfig";
        // git may switch the ones that it tracks, so those are watched instead.
        tollgate.commit_all().await;
        files.split(' ').for_each(|name| tollgate.put(&format!("work/{name}"), "\n"));
        let setup = "git config core.hooksPath .githooks; git config include.path ../shared.gitconfig
                     ln -s ../../scripts/check .git/hooks/pre-commit; git init -q lib";
        tollgate.outside(setup).await;

        let finished =
            tollgate.isolated_as(user, &[], &format!("touch scripts/new web/new && {tries}")).finish().await;

        assert_eq!(finished.stdout, "tried\n");
        assert_lacks(finished.stderr, "set aside");
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn what_is_new_is_set_aside_while_the_run_goes_on() {
    let names = [
        ".envrc",
        ".mcp.json",
        ".vscode/tasks.json",
        "a/b/.claude/settings.json",
        "new/.git/hooks/pre-commit",
        "hooks-to-be/pre-commit",
    ];
    let tollgate = Tollgate::new("");
    tollgate.commit_all().await;
    tollgate.outside("git config core.hooksPath hooks-to-be").await;
    let script = format!(
        "{PLANT}; git init -q new; for name in {}; do plant $name; done; echo ready; cat",
        names.join(" ")
    );
    let mut run = tollgate.isolated(&[], &script);
    run.stdout.wait_for("ready").await;

    let exists = |name: &str| tollgate.path(&format!("work/{name}")).exists();
    until("all to be set aside", || {
        names.iter().all(|name| !exists(name) && exists(&format!("{name}.held")))
    })
    .await;

    let summary = run.finish().await.assert_success().stderr;
    names.iter().for_each(|name| assert_contains(&summary, &format!("{name}.held")));
    assert_contains(tollgate.text_of("work/.envrc.held"), "touch");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn no_way_through_git_runs_the_agents_script() {
    let ways = [
        ("git config core.fsmonitor $PWD/script", "git status"),
        ("git config alias.go '!./script'", "git go"),
        ("git config core.hooksPath evil; plant evil/pre-commit", "git commit --allow-empty -m x"),
        ("git config extensions.worktreeConfig true; git config --worktree core.fsmonitor $PWD/script", "git status"),
        ("cp -rL .git evil; git config -f evil/config core.fsmonitor $PWD/script; echo ../evil >.git/commondir", "git status"),
        (
            "git init -q node_modules/x; (cd node_modules/x; git commit -q --allow-empty -m x); git add node_modules/x
             git -C node_modules/x config core.fsmonitor $PWD/script",
            "git status",
        ),
        (
            "git init -q sub; mv sub/.git plain; git config -f plain/config core.fsmonitor $PWD/script; echo 'gitdir: ../plain' >sub/.git",
            "git -C sub status",
        ),
        ("git init -q sub; git -C sub config core.fsmonitor $PWD/script; chmod 0 sub", "chmod 755 sub; git -C sub status"),
        ("git init -q --bare evil; plant evil/hooks/pre-receive; git remote add origin $PWD/evil", "git push origin main"),
        ("GIT_SEQUENCE_EDITOR='printf \"break\\nexec ./script\\n\" >' git rebase -i HEAD", "git rebase --continue"),
    ];
    for (way, then) in ways {
        let has_run = async |mode: &str| {
            let tollgate = Tollgate::new("");
            tollgate.commit_all().await;
            tollgate.run(&["--isolation", mode], &format!("{PLANT}; plant script; {way}")).finish().await;
            assert!(tollgate.path("work/script").exists());
            tollgate.outside(&format!("rm -f ran; {then} || true")).await;
            tollgate.path("work/ran").exists()
        };
        assert_eq!((has_run("off").await, has_run("required").await), (true, false), "{way}");
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_protected_file_that_is_replaced_is_set_aside_and_the_users_git_settings_stay() {
    let tollgate = Tollgate::new("");
    tollgate.commit_all().await;
    tollgate.put("work/.mcp.json", "{}");
    tollgate.put("work/.vscode/settings.json", "{}");
    tollgate.outside("git config alias.st status").await;
    let mut run = tollgate.run(&["--isolation", "required"], "echo ready; cat; git config user.name Agent");
    run.stdout.wait_for("ready").await;

    tollgate
        .outside(
            "echo '[1]' >new; mv new .mcp.json; echo '[2]' >.vscode/launch.json; git config pull.rebase true",
        )
        .await;

    until("the file to be set aside", || tollgate.path("work/.mcp.json.held").exists()).await;
    run.finish().await;
    assert_eq!(
        tollgate.outside("cat .vscode/launch.json; git config alias.st; git config pull.rebase").await,
        "[2]\nstatus\ntrue\n"
    );
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn an_agent_that_keeps_putting_one_back_is_ended() {
    let script = "for n in $(seq 200); do echo x >.envrc; for wait in $(seq 500); do [ -e .envrc ] || break; sleep 0.01; done; done";
    let finished =
        Tollgate::new("").isolated(&[], &format!("{script}; echo went on")).finish().await.assert_code(125);

    assert_contains(finished.stderr, "set aside 50 times");
    assert_eq!(finished.stdout, "");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_user_can_name_one_as_writable_and_a_builds_repositories_can_be_removed() {
    let tollgate = Tollgate::new("");
    ["work/.vscode/tasks.json", "work/.idea/x.xml", "work/.husky/_/h"]
        .iter()
        .for_each(|path| tollgate.put(path, "old\n"));
    tollgate.outside("git init -q build/_deps/lib").await;
    let script = "echo new | tee .vscode/tasks.json .vscode/launch.json .idea/x.xml .husky/_/h; rm -r build";

    tollgate.isolated_output(&["--write", ".vscode", "--write", "."], script).await;

    assert_eq!(
        tollgate.outside("ls; cat .vscode/*.json .idea/x.xml .husky/_/h").await,
        "new\nnew\nold\nold\n"
    );
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_change_to_instructions_is_named() {
    let tollgate = Tollgate::new("");
    ["work/AGENTS.md", "work/docs/guide.md", "work/MEMORY.md", "work/same/CLAUDE.md"]
        .iter()
        .for_each(|path| tollgate.put(path, "old\n"));
    tollgate.outside("ln -s docs/guide.md CLAUDE.md").await;

    let script = "echo new >>AGENTS.md; echo new >docs/guide.md; rm MEMORY.md; touch same/CLAUDE.md; echo new >docs/.cursorrules";
    let summary = tollgate.isolated(&[], script).finish().await.stderr;

    assert_contains(
        summary,
        "instructions for later runs have changed: AGENTS.md, CLAUDE.md, MEMORY.md, docs/.cursorrules\n",
    );
}
