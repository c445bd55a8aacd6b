//! The user is asked about each new version of a file that runs outside.

use super::USERS;
use super::held::{CONFIG, HELD, behind_a_teammate, everything};
use crate::support::*;

pub const QUESTION: &str = "[y/N/d]";
const RUN: &str = "tollgate run --isolation required -- bash agent.sh";
/// Prints nothing if no file is changed, marked, set aside or read-only.
const TRACES: &str = "git status -suno; git ls-files -v | sed /^H/d
    find . ! -path '*.git/*' -type f '(' -name '*.held*' -o ! -perm -200 ')'";

impl Tollgate {
    /// The files that have a version to review.
    pub async fn to_review(&self) -> Vec<String> {
        let listed = self.json(&["review"]).await;
        listed.as_array().unwrap().iter().map(|it| it["path"].as_str().unwrap().to_owned()).collect()
    }
}

/// Answers the question about this file.
async fn answer(terminal: &mut Terminal, file: &str, answer: &str) {
    terminal.shows(&format!("tollgate: {file} runs outside")).await;
    terminal.answer(QUESTION, answer).await;
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn yes_puts_each_version_in_place_and_leaves_no_trace() {
    for settings in ["", "git config core.splitIndex true; git update-index --split-index"] {
        let tollgate = behind_a_teammate(settings, &everything()).await;
        let mut terminal = tollgate.on_terminal(&format!("{RUN}; echo status $?"), "git pull -q; exit 3");

        for file in HELD {
            answer(&mut terminal, file, "y").await;
        }

        terminal.shows("status 3").await;
        assert_contains(terminal.text(), "  |  5\n  | +theirs1\n  | +theirs22\n");
        assert_contains(terminal.text(), "  | new file\n  | becomes executable\n");
        assert_lacks(terminal.text(), "wait for");
        let look = format!("git diff-files --quiet; {TRACES}; test -x web/.husky/pre-commit; cat .envrc");
        assert_eq!(tollgate.outside(&look).await, "theirs1\ntheirs22\n");

        let there_and_back = "git checkout -q HEAD~2; git checkout -q main";
        let finished = tollgate.isolated_as(USERS[0], &[], there_and_back).finish().await.assert_success();
        assert_lacks(finished.stderr, "review");
        assert_eq!(tollgate.outside(&format!("{TRACES}; tail -1 .envrc")).await, "theirs22\n");
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn no_is_not_asked_again_until_the_user_reviews_and_drops_it() {
    let tollgate = behind_a_teammate("", &format!("echo theirs | tee {CONFIG} .envrc; save")).await;
    let script =
        format!(r"{RUN}; {RUN}; echo second over; read; printf '\e[H\e[2J'; tollgate review; echo reviewed");
    let mut terminal = tollgate.on_terminal(&script, "git pull -q");

    answer(&mut terminal, ".envrc", "").await;
    answer(&mut terminal, CONFIG, "n").await;

    terminal.shows("second over").await;
    assert_contains(terminal.text(), "git still has the new version");
    assert_eq!(terminal.text().matches(QUESTION).count(), 2);
    assert_eq!(terminal.text().matches("wait for `tollgate review`").count(), 2);
    terminal.type_in("\r").await;
    until("an empty screen", || !terminal.text().contains("second over")).await;
    answer(&mut terminal, ".envrc", "d").await;
    answer(&mut terminal, CONFIG, "d").await;
    terminal.shows("reviewed").await;
    let commit = format!("git status -suno; git commit -qam mine; {TRACES}; git diff --name-only HEAD~2");
    assert_eq!(tollgate.outside(&commit).await, format!(" D .envrc\n M {CONFIG}\n"));
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_user_gets_their_own_edit_and_git_setting_back() {
    let tollgate = behind_a_teammate("", "").await;
    let mut terminal = tollgate.on_terminal(&format!("{RUN}; echo over"), "echo ready; read");
    terminal.shows("ready").await;
    for (text, kept_as) in [("draft", "held"), ("mine", "held2")] {
        tollgate.outside(&format!("echo {text} >{CONFIG}")).await;
        let is_set_aside = || tollgate.path(&format!("work/{CONFIG}.{kept_as}")).exists();
        until("the edit to be set aside", || {
            is_set_aside() && tollgate.path(&format!("work/{CONFIG}")).exists()
        })
        .await;
    }
    tollgate.outside("git config alias.st status").await;
    terminal.type_in("\r").await;

    answer(&mut terminal, ".git/config", "y").await;
    answer(&mut terminal, CONFIG, "y").await;

    terminal.shows("\nover").await;
    assert_contains(terminal.text(), "Yes also deletes 1 older version");
    let look = format!("cat {CONFIG}; git config alias.st; git remote; {TRACES}");
    assert_eq!(tollgate.outside(&look).await, format!("mine\nstatus\norigin\n M {CONFIG}\n"));
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn nothing_hides_a_line_or_answers_and_only_what_was_shown_is_taken() {
    let tollgate = Tollgate::new("");
    let agent =
        r"printf 'a\rb\033[8m\n%0300d\n' 0 >.envrc; echo ready; read; printf '\033[8m\033(0\033[c\033[6n'";
    let mut terminal = tollgate.on_terminal(&format!("{RUN}; echo over"), agent);
    terminal.shows("ready").await;
    terminal.type_in("\r").await;
    while !terminal.text().contains("runs outside") {
        terminal.type_in("y\r").await;
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
    terminal.shows(QUESTION).await;

    terminal.type_in("\x1b[200~y\x1b[201~\r").await;

    until("the question again", || terminal.text().matches(QUESTION).count() == 2).await;
    assert!(!tollgate.path("work/.envrc").exists());
    assert_contains(terminal.text(), "  | +a\\rb\\u{1b}[8m\n  | +000");
    assert_contains(terminal.text(), "0\n  : 000");
    assert_contains(terminal.bytes().rsplit_once("\x1b(0").unwrap().1, "\x1b[0m\x1b(B");
    tollgate.put("work/.envrc.held", "swapped");
    terminal.answer(QUESTION, "y").await;
    terminal.shows("\nover").await;
    assert_eq!(tollgate.text_of("work/.envrc"), format!("a\rb\x1b[8m\n{:0300}\n", 0));
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn what_cannot_be_shown_whole_cannot_be_accepted() {
    let tollgate = Tollgate::new("");
    let agent = r"seq 3000 >.envrc; printf '\377' >.exrc; seq 300 >.mcp.json";
    let mut terminal = tollgate.on_terminal(&format!("{RUN}; tollgate review; echo over"), agent);

    for key in ["y", "n", "y", "n", "d"] {
        terminal.answer("[N/d]", key).await;
    }
    terminal.answer(QUESTION, "y").await;

    terminal.shows("\nover").await;
    assert_eq!(terminal.bytes().matches("left for later").count(), 2);
    assert_eq!(tollgate.outside("ls -A; wc -l <.mcp.json").await, ".envrc.held\n.mcp.json\nagent.sh\n300\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_commit_on_another_branch_is_asked_about_too() {
    let tollgate = behind_a_teammate("", "").await;
    let agent =
        "git clone -q . /tmp/side; (cd /tmp/side; echo theirs >.envrc; git add -A; git commit -qm own)
        git fetch -q /tmp/side main:side";
    let summary = tollgate.isolated_as(USERS[0], &[], agent).finish().await.assert_success().stderr;
    assert_contains(summary, "wait for `tollgate review`: .envrc. Review before you check out");
    assert_contains(tollgate.cli(&["review"]).await.stdout, ".envrc: on the branch side\n");

    let mut terminal = tollgate.on_terminal("tollgate review; echo over", "");
    terminal.answer("[y/N]", "y").await;

    terminal.shows("\nover").await;
    assert!(!tollgate.path("work/.envrc").exists());
    tollgate.isolated_as(USERS[0], &[], "git switch -q side").finish().await.assert_success();
    assert_eq!(tollgate.outside(&format!("{TRACES}; cat .envrc")).await, "theirs\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_review_waits_for_a_run_to_end_and_works_in_a_project_that_was_moved() {
    let tollgate = behind_a_teammate("", &format!("echo theirs >{CONFIG}; save")).await;
    tollgate.isolated_as(USERS[0], &[], "git pull -q").finish().await.assert_success();
    let mut run = tollgate.isolated_as(USERS[0], &[], "echo ready; cat");
    run.stdout.wait_for("ready").await;
    tollgate.on_terminal("tollgate review", "").shows("a run is going on").await;
    run.finish().await;

    let mut terminal = tollgate.on_terminal("cp -r . ../copy; cd ../copy; tollgate review; echo over", "");
    answer(&mut terminal, CONFIG, "y").await;

    terminal.shows("\nover").await;
    assert_eq!(tollgate.outside(&format!("cd ../copy; {TRACES}; cat {CONFIG}")).await, "theirs\n");
}
