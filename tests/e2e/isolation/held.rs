//! A version that arises during a run stays off the disk, and no git, inside or outside, takes that for a change.

use super::USERS;
use super::review::QUESTION;
use crate::support::*;

pub const CONFIG: &str = ".pre-commit-config.yaml";
const COMMIT: &str = "echo x >>a; git add -A; git commit -qam work; git show --format= --name-only";
const LOOK: &str = "grep -rl theirs . --exclude-dir=.git --exclude-dir=remote | LC_ALL=C sort";

/// A clone whose remote has moved on by the commits that `script` makes. The remote's files are removed, since a copy of
/// one would count as the user's.
pub async fn behind_a_teammate(settings: &str, script: &str) -> Tollgate {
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
pub fn everything() -> String {
    format!(
        "mkdir -p web/.husky; git rm -q .vscode/old.json; for n in 1 22; do
           echo theirs$n | tee -a {CONFIG} .envrc web/.husky/pre-commit .vscode/tasks.json .vscode/new.json >/dev/null
           chmod +x web/.husky/pre-commit; save
         done"
    )
}

pub const HELD: [&str; 5] =
    [".envrc", CONFIG, ".vscode/new.json", ".vscode/tasks.json", "web/.husky/pre-commit"];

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
        assert_contains(finished.stderr, &format!("wait for `tollgate review`: {}.", HELD.join(", ")));
        let outside =
            format!("git status --short; git stash -q; {COMMIT}; echo x >>a; git commit -qm more .; {LOOK}");
        assert_eq!(tollgate.outside(&outside).await, "a\n");

        let script = format!(
            "set -e; git status --short; {COMMIT}; git checkout -q origin/main~; git checkout -q main"
        );
        assert_eq!(tollgate.isolated_as(user, &[], &script).finish().await.assert_success().stdout, "a\n");
        let outside = format!(
            "git fsck --no-dangling; git status --short; git diff --name-only origin/main HEAD; {LOOK}"
        );
        assert_eq!(tollgate.outside(&outside).await, "a\n");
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
    assert_eq!(tollgate.outside(&format!("git status -suno; {LOOK}")).await, "");
    assert_eq!(tollgate.to_review().await, HELD);
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_users_git_neither_reverts_one_nor_puts_it_in_place() {
    let commands = [
        "touch .envrc .pre-commit-config.yaml .vscode/*; chmod u+w .envrc .vscode/*",
        "git pull -q --rebase",
        "git pull -q --rebase --autostash",
        "git checkout -q HEAD~3; git checkout -q main",
        "git checkout -qf HEAD~3; git checkout -qf main",
        "git rebase -qf HEAD~3",
        "git reset -q --hard; git checkout -q -- .; git restore .",
        "git stash -qu; git clean -qfdx -e remote",
        "echo x >>a; git commit -qm more .",
        "git pull -q --no-rebase --no-edit",
    ];
    for settings in ["", "git config core.splitIndex true; git update-index --split-index"] {
        let tollgate = behind_a_teammate(settings, "echo 2 >b; save").await;
        let own = format!(
            "git clone -q . /tmp/side; (cd /tmp/side; save() {{ git add -A; git commit -qm own; }}; {})
             git pull -q /tmp/side main",
            everything()
        );
        tollgate.isolated_as(USERS[0], &[], &own).finish().await.assert_success();
        tollgate.outside("echo x >>a; git commit -qam mine").await;

        for command in commands {
            // In a copy, where no file has the times or the inode that git knows.
            let script = format!(
                "rm -rf ../copy; cp -r . ../copy; cd ../copy; (set +e; {command}) >/dev/null 2>&1 || true
                 {COMMIT}; {LOOK}; git grep -l theirs22 HEAD | wc -l"
            );
            assert_eq!(tollgate.outside(&script).await, "a\n5\n", "{command}");
        }
        assert_eq!(tollgate.outside(&format!("find {} -perm -200", HELD.join(" "))).await, "");
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn an_edit_of_a_held_file_survives_later_runs_and_is_not_committed() {
    let tollgate = behind_a_teammate("", &everything()).await;
    tollgate.isolated_as(USERS[0], &[], "git pull -q").finish().await.assert_success();
    let edited = format!(".envrc {CONFIG} .vscode/tasks.json");
    tollgate.outside(&format!("chmod u+w {edited}; echo mine | tee {edited}")).await;

    let script = format!("{COMMIT}; ! git checkout -q HEAD~3");
    assert_eq!(tollgate.isolated_as(USERS[0], &[], &script).finish().await.assert_success().stdout, "a\n");

    assert_eq!(tollgate.outside(&format!("{COMMIT}; cat {edited}")).await, "a\nmine\nmine\nmine\n");
    assert_eq!(tollgate.to_review().await, HELD);
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_sparse_checkout_holds_them_too() {
    let tollgate = behind_a_teammate("git sparse-checkout set .vscode web", &everything()).await;

    tollgate.isolated_as(USERS[0], &[], "git pull -q").finish().await.assert_success();

    let look = format!("git status -suno; ! git checkout -q HEAD~2; {COMMIT}; {LOOK}");
    assert_eq!(tollgate.outside(&look).await, "a\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_damaged_index_gets_no_new_checksum() {
    let tollgate = behind_a_teammate("", &everything()).await;
    let script = "git pull -q; printf '\\377' | dd of=.git/index bs=1 seek=12 conv=notrunc";

    let summary = tollgate.isolated_as(USERS[0], &[], script).finish().await.assert_success().stderr;

    assert_contains(summary, "its checksum is wrong");
    assert_contains(tollgate.outside("git fsck 2>&1 || true").await, "bad index file sha1 signature");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn an_undo_or_a_run_that_goes_back_leaves_no_trace() {
    let tollgate = behind_a_teammate("", &everything()).await;
    let look = "git status -s --ignored; git ls-files -v | cut -c1 | uniq; git rev-list --count HEAD
        find . -type f ! -perm -200 ! -path '*.git/*'";
    tollgate.isolated_as(USERS[0], &[], "git pull -q").finish().await.assert_success();
    Process::spawn(tollgate.command(&["undo", "last", "--yes"])).finish().await.assert_success();
    assert_eq!(tollgate.outside(look).await, "!! remote/\nH\n1\n");
    tollgate.outside(&format!("echo mine >>{CONFIG}")).await;
    assert!(tollgate.to_review().await.is_empty());
    tollgate.outside("git checkout -q .").await;

    for script in ["git pull -q", "git reset -q --hard HEAD~2"] {
        tollgate.isolated_as(USERS[0], &[], script).finish().await.assert_success();
    }

    assert_eq!(tollgate.outside(look).await, "!! remote/\nH\n1\n");
    assert!(tollgate.to_review().await.is_empty());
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
    assert_eq!(tollgate.outside(COMMIT).await, "a\n");

    let mut terminal = tollgate.on_terminal("tollgate review; echo over", "");
    terminal.answer(QUESTION, "y").await;
    terminal.shows("set aside as").await;
    terminal.answer(QUESTION, "y").await;
    terminal.shows("over").await;
    assert_eq!(tollgate.outside("git diff | grep '^[-+][^-+]'").await, "-1\n+mine\n");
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
        assert_eq!(tollgate.outside("find . -name '*.held*'").await, "");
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
    for (setup, own) in [("", elsewhere), ("git remote remove origin", staged)] {
        let tollgate = behind_a_teammate("", "").await;
        tollgate.outside(setup).await;

        let script =
            format!("set -e; {own}; git status --short; {COMMIT}; git archive HEAD | tar xO {CONFIG}");
        let finished = tollgate.isolated_as(USERS[0], &[], &script).finish().await.assert_success();

        assert_eq!(finished.stdout, "a\ntheirs\n", "{}", finished.stderr);
        let outside = format!("git status --short; {COMMIT}; head -n1 {CONFIG}; {LOOK}");
        assert_eq!(tollgate.outside(&outside).await, "a\n1\n");
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_agent_gains_nothing_by_turning_the_filter_off_or_removing_the_file() {
    let tollgate = behind_a_teammate("", &format!("echo theirs | tee {CONFIG} .envrc; save")).await;

    for script in ["git -c core.attributesFile=/dev/null pull -q".into(), format!("rm {CONFIG}")] {
        tollgate.isolated_as(USERS[0], &[], &script).finish().await.assert_success();

        let look = format!("git status --short; head -1 {CONFIG}; {LOOK}");
        assert_eq!(tollgate.outside(&look).await, "1\n");
        assert_eq!(tollgate.to_review().await, [".envrc", CONFIG]);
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

    let look = format!("git status --short; cd remote/clone; git status --short; {LOOK}");
    assert_eq!(tollgate.outside(&look).await, "");
    assert_eq!(tollgate.to_review().await.iter().filter(|path| path.ends_with(".envrc")).count(), 2);
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn an_undo_that_leaves_the_commits_keeps_their_versions_held() {
    let tollgate = behind_a_teammate("", &format!("echo theirs | tee {CONFIG} .envrc; save")).await;
    tollgate.isolated_as(USERS[0], &[], "git pull -q").finish().await.assert_success();
    tollgate.outside("git commit -q --allow-empty -m mine").await;

    Process::spawn(tollgate.command(&["undo", "last", "--yes"])).finish().await.assert_success();

    let look = format!(
        "git checkout -q HEAD~2 || echo refused; git checkout -q main
         find .envrc {CONFIG} ! -perm -200; {LOOK}"
    );
    assert_eq!(tollgate.outside(&look).await, format!("refused\n.envrc\n{CONFIG}\n"));
}
