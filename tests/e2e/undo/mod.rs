//! `tollgate diff` and `tollgate undo`.

mod random_changes;

use serde_json::json;

use crate::support::*;

fn project() -> Tollgate {
    let tollgate = Tollgate::new("");
    for (name, text) in [("keep", "same\n"), ("src/edit", "one\ntwo\n"), ("gone", "precious\n")] {
        tollgate.put(&format!("work/{name}"), text);
    }
    tollgate
}

const WORK: &str = "printf 'one\\n2\\n' >src/edit; rm gone; mkdir new; echo fresh >new/file";
/// Every name with its content, but for git's own.
const LOOK: &str = "grep -r --exclude-dir=.git '' . | sort";

#[tokio::test]
async fn the_summary_counts_the_changes_and_diff_shows_them() {
    let tollgate = project();

    let summary = tollgate.run(&[], WORK).finish().await.assert_success().stderr;

    assert_contains(summary, "1 file changed, 1 file added, 1 file deleted: see `tollgate diff run_");
    assert_eq!(
        tollgate.cli(&["diff", "last"]).await.assert_success().stdout,
        "diff --git a/gone b/gone\ndeleted file mode 100700\n--- a/gone\n+++ /dev/null\n@@ -1 +0,0 @@\n-precious\n\
         diff --git a/new/file b/new/file\nnew file mode 100644\n--- /dev/null\n+++ b/new/file\n@@ -0,0 +1 @@\n+fresh\n\
         diff --git a/src/edit b/src/edit\n--- a/src/edit\n+++ b/src/edit\n@@ -1,2 +1,2 @@\n one\n-two\n+2\n"
    );
    assert_lacks(tollgate.run(&[], "cat keep; touch keep").finish().await.stderr, "tollgate undo");
}

#[tokio::test]
async fn a_saved_diff_is_exact_and_a_piped_one_says_when_it_is_not() {
    let tollgate = project();
    tollgate.run(&[], r"printf '\357\273\277a\n' >marked").finish().await.assert_success();

    let save = format!("'{}' diff last >~/patch", tollgate.binary.display());
    tollgate.outside(&save).await;
    let piped = tollgate.cli(&["diff", "last"]).await;

    assert_contains(tollgate.text_of("home/patch"), "+\u{feff}a\n");
    assert_contains(piped.stdout, r"+\u{feff}a");
    assert_contains(piped.stderr, "redirect the diff to a file");
}

#[tokio::test]
async fn what_an_agent_wrote_stays_text_in_a_diff() {
    let tollgate = project();
    let summary =
        tollgate.run(&[], r"printf 'a\033[2Jb\n' >$'x\033[1m\ny'; printf '\0' >binary").finish().await.stderr;

    let shown =
        tollgate.cli(&["diff", "last"]).await.stdout + &tollgate.cli(&["undo", "last", "--yes"]).await.stdout;

    assert_lacks(summary + &shown, "\x1b");
    for part in [
        r#"+++ "b/x\033[1m\012y""#,
        r"+a\u{1b}[2Jb",
        "Binary files /dev/null and b/binary differ",
        r"removed x\u{1b}[1m\ny",
    ] {
        assert_contains(&shown, part);
    }
}

#[tokio::test]
async fn undo_asks_first_and_can_itself_be_undone() {
    let tollgate = project();
    let before = tollgate.outside(LOOK).await;
    tollgate.run(&[], WORK).finish().await;
    let after = tollgate.outside(LOOK).await;

    tollgate.cli(&["undo", "last"]).await.assert_failure(&["restore gone", "remove new/file", "add --yes"]);
    assert_eq!(tollgate.outside(LOOK).await, after);
    let mut terminal = tollgate.on_terminal("rm agent.sh; tollgate undo last", "");
    terminal.answer("[y/N]", "y").await;
    terminal.shows("tollgate undo undo_").await;
    assert_eq!(tollgate.outside(LOOK).await, before);

    let text = terminal.text();
    tollgate.cli(&["undo", text.split_whitespace().last().unwrap(), "--yes"]).await.assert_success();
    assert_eq!(tollgate.outside(LOOK).await, after);
}

#[tokio::test]
async fn undo_skips_and_names_what_changed_after_the_run() {
    let tollgate = project();
    tollgate.run(&[], WORK).finish().await;
    tollgate.outside("echo mine >>src/edit; echo mine >new/other; echo mine >keep").await;

    let undone = tollgate.cli(&["undo", "last", "--yes"]).await.assert_success();

    assert_contains(undone.stdout, "skipped src/edit: it changed after the run");
    assert_eq!(
        tollgate.outside(LOOK).await,
        "./gone:precious\n./keep:mine\n./new/other:mine\n./src/edit:2\n./src/edit:mine\n./src/edit:one\n"
    );
}

#[tokio::test]
async fn undo_takes_back_only_the_paths_that_are_named() {
    let tollgate = project();
    tollgate.run(&[], "rm -r src gone").finish().await;

    tollgate.cli(&["undo", "last", "keep", "--yes"]).await.assert_failure(&["did not change"]);
    let undone = tollgate.json(&["undo", "last", "src/edit", "--yes"]).await;

    assert_eq!(undone["restored"], json!([tollgate.path("work/src/edit").canonicalize().unwrap()]));
    assert_eq!(tollgate.outside(LOOK).await, "./keep:same\n./src/edit:one\n./src/edit:two\n");
}

#[tokio::test]
async fn last_is_the_newest_run_of_this_project_or_else_of_this_user() {
    let tollgate = project();
    let in_directory = async |directory: &str, args: &[&str]| {
        std::fs::create_dir_all(tollgate.path(directory)).unwrap();
        let mut command = tollgate.command(args);
        command.current_dir(tollgate.path(directory));
        Process::spawn(command).finish().await
    };
    tollgate.cli(&["runs", "show", "last"]).await.assert_failure(&["no run yet"]);
    in_directory("work", &["run", "--", "true"]).await;
    in_directory("second", &["run", "--", "false"]).await;

    for (directory, command) in [("work/src", "true"), ("second", "false"), ("third", "false")] {
        assert_eq!(
            in_directory(directory, &["runs", "show", "last", "--json"]).await.json()["command"],
            command
        );
    }
    tollgate.cli(&["diff", "run_unknown"]).await.assert_failure(&["there is no checkpoint"]);
}

#[tokio::test]
#[ignore = "needs git and user namespaces"]
async fn a_project_that_was_deleted_whole_comes_back_but_for_its_bulk() {
    for mode in ["required", "off"] {
        let tollgate = project();
        tollgate.put("work/.gitignore", "node_modules\n.env\n*.log\n");
        tollgate.commit_all().await;
        tollgate.put("work/node_modules/left-pad/index.js", "bulk\n");
        tollgate.put("work/.env", "PASSWORD=hunter2\n");
        tollgate.outside("echo a >keep; git stash -q; echo b >keep; git add keep; echo c >keep; echo d >new; echo e >small.log").await;
        let look = "git status --short; git stash list; git log --oneline; git diff HEAD; cat .env small.log; git fsck";
        let before = tollgate.outside(look).await;

        let summary = tollgate.run(&["--isolation", mode], "rm -rf $PWD").finish().await.stderr;
        let mut undo = tollgate.command(&["undo", "last", "--yes"]);
        undo.current_dir(tollgate.path("home"));
        Process::spawn(undo).finish().await.assert_success();

        assert_eq!(tollgate.outside(look).await, before);
        assert_contains(summary, "not in the checkpoint: node_modules");
        assert_eq!(tollgate.outside("grep -rl hunter2 ../state || true").await, "");
    }
}

#[tokio::test]
#[ignore = "needs git"]
async fn commits_go_back_unless_git_has_been_used_since() {
    for (later, history) in
        [("git status", "first\n"), ("git commit -q --allow-empty -m mine", "mine\nsecond\nfirst\n")]
    {
        let tollgate = project();
        tollgate.commit_all().await;
        tollgate.run(&[], "git rm -q gone; git commit -qm second").finish().await.assert_success();
        tollgate.outside(later).await;

        tollgate.cli(&["undo", "last", "--yes"]).await.assert_success();

        assert_eq!(
            tollgate.outside("git fsck; git log --format=%s; cat gone").await,
            format!("{history}precious\n")
        );
    }
}

#[tokio::test]
#[ignore = "needs git"]
async fn undo_leaves_the_work_of_an_agent_in_another_worktree() {
    let tollgate = project();
    tollgate.commit_all().await;
    tollgate.outside("git worktree add -q ../side").await;
    let mut first = tollgate.run(&[], "rm gone; echo ready; cat");
    first.stdout.wait_for("ready").await;
    let mut second =
        tollgate.command(&["run", "--", "sh", "-c", "echo theirs >keep; git commit -qam theirs"]);
    second.current_dir(tollgate.path("side"));
    Process::spawn(second).finish().await.assert_success();
    tollgate.cli(&["undo", "last", "--yes"]).await.assert_failure(&["still running"]);
    first.finish().await;

    let undone = tollgate.cli(&["undo", "last", "--yes"]).await.assert_success();

    assert_contains(undone.stdout, "side/keep: another run worked there at the same time");
    assert_eq!(
        tollgate.outside("cat gone ../side/keep; git log -1 --format=%s side").await,
        "precious\ntheirs\ntheirs\n"
    );
}

#[tokio::test]
async fn a_run_cannot_take_source_out_of_later_checkpoints_and_bulk_that_it_writes_is_named() {
    let tollgate = project();
    ["work/node_modules/a/index.js", "work/web/node_modules/b/index.js"]
        .iter()
        .for_each(|path| tollgate.put(path, "1\n"));
    let hide = "touch src/CACHEDIR.TAG; echo src >.gitignore; echo 2 >node_modules/a/index.js; mkdir env; touch env/{pyvenv.cfg,.gitignore}";

    assert_contains(
        tollgate.run(&[], hide).finish().await.stderr,
        "which `diff` and `undo` leave out: env, node_modules\n",
    );
    assert_contains(tollgate.cli(&["diff", "last"]).await.stderr, "not shown: env, node_modules\n");

    tollgate.put("work/src/edit", "mine\n");
    tollgate.run(&[], "echo lost >src/edit").finish().await;
    tollgate.cli(&["undo", "last", "--yes"]).await.assert_success();
    assert_eq!(tollgate.text_of("work/src/edit"), "mine\n");
}
