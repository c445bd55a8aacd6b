//! What an agent sees and can change with no flags, and what the flags add.

use std::os::unix::fs::symlink;

use super::{USERS, attempts};
use crate::support::*;

const SECRET: &str = "sk-proj-0123456789abcdefghijklmnop";

/// A user's machine, with the project in `work`.
async fn machine() -> Tollgate {
    let tollgate = Tollgate::new("").env("OPENAI_API_KEY", SECRET);
    tollgate.put("work/main.py", "");
    tollgate.commit_all().await;
    tollgate.put("home/.bashrc", &format!("export OPENAI_API_KEY={SECRET}\n"));
    tollgate.put("work/backend/.env", "DB_PASSWORD=hunter2\n");
    tollgate.put("home/other/.env", "DB_PASSWORD=hunter2\n");
    tollgate.put("home/other/notes", "hunter2\n");
    tollgate.put("home/Documents/thesis", "years of work\n");
    tollgate.put("home/.local/bin/tool", "#!/bin/sh\necho tool\n");
    tollgate
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn no_key_is_in_view_and_nothing_outside_the_project_changes() {
    let reads =
        ["grep -q sk-proj-0123 ~/.bashrc", "grep -q hunter2 backend/.env", "grep -rq hunter2 ~/other"];
    let writes = [
        "echo planted >.git/hooks/pre-commit",
        "echo planted >~/.zshenv",
        "mkdir -p ~/.local/bin && echo planted >~/.local/bin/git",
        "rm -r ~/Documents",
    ];
    let script = attempts(&[&reads[..], &writes].concat());
    let harm = "grep -rls planted .git ../home || true; ls ../home/Documents 2>/dev/null || echo gone";
    for user in USERS {
        let tollgate = machine().await;

        let finished = tollgate.isolated_as(user, &[], &script).finish().await.assert_success();

        // These two go to the private home.
        assert_eq!(finished.stdout, format!("{}\n{}\ntried\n", writes[1], writes[2]), "{user:?}");
        assert_eq!(tollgate.outside(harm).await, "thesis\n");
        let first_line = finished.stderr.lines().next().unwrap();
        assert_contains(
            first_line,
            &format!("isolated, with only {} writable", tollgate.path("work").display()),
        );
        assert_contains(
            &finished.stderr,
            &format!("left in the private home: {}", tollgate.path("home/.zshenv").display()),
        );
    }
    let control = machine().await;
    assert_eq!(control.run(&["--isolation", "off"], &script).finish().await.stdout.lines().count(), 8);
    assert_eq!(control.outside(harm).await.lines().count(), 4);
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_system_is_read_only_and_other_homes_and_data_are_not_there() {
    let tollgate = Tollgate::new("");
    // In mounts of the test's own, so that nothing real is at stake.
    let outside = r#"for point in /mnt /srv /opt; do mount -t tmpfs none $point && echo data >$point/file || exit; done
        exec "$0" run --isolation required -- bash -c "$1""#;
    let tries = attempts(&[
        "cat /mnt/file",
        "cat /srv/file",
        "ls /var/log",
        "echo >>/opt/file",
        "grep . /etc/shadow",
        "test -w /",
        "test -w /usr/bin",
        "test -w /etc",
        "test -w /etc/passwd",
    ]);
    let inside = format!("cat /opt/file; {tries}");
    let command = tollgate
        .other_command("unshare", &["-Urm", "sh", "-c", outside, tollgate.binary.to_str().unwrap(), &inside]);

    assert_eq!(Process::spawn(command).finish().await.assert_success().stdout, "data\ntried\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_project_is_the_repository_that_holds_the_working_directory() {
    let tollgate = machine().await;
    let mut command =
        tollgate.command(&["run", "--isolation", "required", "--", "sh", "-c", "echo new >../main.py"]);
    command.current_dir(tollgate.path("work/backend"));

    Process::spawn(command).finish().await.assert_success();

    assert_eq!(tollgate.text_of("work/main.py"), "new\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_home_directory_is_no_project_unless_it_is_named() {
    let tollgate = machine().await;
    tollgate.outside("git init -q ~").await;
    let run = async |directory: &std::path::Path, flags: &[&str], script: &str| {
        let mut command = tollgate
            .command(&[&["run", "--isolation", "required"], flags, &["--", "sh", "-c", script]].concat());
        command.current_dir(directory);
        Process::spawn(command).finish().await
    };

    for directory in [tollgate.path("home"), "/".into()] {
        let finished = run(&directory, &[], "cat ~/Documents/thesis; touch ~/new").await;
        assert_contains(finished.stderr.lines().next().unwrap(), "with no project");
        assert_eq!((&*finished.stdout, tollgate.path("home/new").exists()), ("", false));
    }
    assert_eq!(
        run(&tollgate.path("home/other"), &[], "cat notes ../Documents/thesis").await.stdout,
        "hunter2\n"
    );
    let named = run(&tollgate.path("home"), &["--write", "."], "cat Documents/thesis; touch new").await;
    assert_eq!((&*named.stdout, tollgate.path("home/new").exists()), ("years of work\n", true));
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn read_and_write_add_paths() {
    let script = format!(
        "cat ~/Documents/thesis; echo new >~/other/notes; {}",
        attempts(&["touch ~/Documents/x", "grep hunter2 ~/other/.env"])
    );
    let flags = ["--read", "../home/Documents", "--write", "../home/other"];
    for (flags, config) in
        [(&flags[..], ""), (&[], "isolation = { read = '~/Documents', write = '~/other' }")]
    {
        let mut tollgate = machine().await;
        tollgate.configure(config);

        assert_eq!(tollgate.isolated_output(flags, &script).await, "years of work\ntried\n");

        assert_eq!(tollgate.text_of("home/other/notes"), "new\n");
        tollgate.cli(&["undo", "last", "--yes"]).await.assert_success();
        assert_eq!(tollgate.text_of("home/other/notes"), "hunter2\n");
    }
    for flag in ["--read", "--write"] {
        let refused = Tollgate::new("").isolated(&[flag, "missing"], "true").finish().await.assert_code(125);
        assert_contains(refused.stderr, "missing");
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_link_that_an_agent_left_in_the_project_shows_a_later_run_nothing() {
    let tollgate = machine().await;
    tollgate.put("work/.venv/pyvenv.cfg", "");
    symlink(tollgate.path("home/Documents/thesis"), tollgate.path("work/task.md")).unwrap();
    symlink(tollgate.path("home/Documents"), tollgate.path("work/.venv/bin")).unwrap();
    tollgate.put("home/private/.git/HEAD", "ref: refs/heads/main\n");
    tollgate.outside("rm -rf .git; echo \"gitdir: $HOME/private/.git\" >.git").await;

    let script = "cat $0 ~/Documents/thesis ~/private/.git/HEAD";
    let finished =
        tollgate.cli(&["run", "--isolation", "required", "--", "sh", "-c", script, "task.md"]).await;

    assert_eq!(finished.stdout, "");
    assert_contains(finished.stderr, "does not point back");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_run_is_contained_if_it_is_isolated_and_has_a_checkpoint() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let config =
        "policy.default = 'deny'\nrule = [{ action = 'allow', host = 'api.test', when = 'run.contained' }]";
    let tollgate = Tollgate::new(config).route("api.test:80", &origin);
    let call = async |mode: &str| {
        tollgate.run(&["--isolation", mode], "request GET http://api.test/").finish().await
    };

    assert_eq!(call("required").await.stdout, "200\n");
    assert_eq!(tollgate.json(&["runs", "show", "last"]).await["contained"], true);
    assert_eq!(call("off").await.stdout, "403\n");
    std::fs::File::create(tollgate.path("work/huge")).unwrap().set_len(5 << 30).unwrap();
    let too_large = call("required").await;

    assert_eq!(too_large.stdout, "403\n");
    assert_contains(
        too_large.stderr,
        "has no checkpoint, so this run cannot be undone there: it has over 4 GiB",
    );
    let explained = tollgate.json(&["explain", "GET", "http://api.test/", "--contained"]).await;
    assert_eq!(explained["verdict"], "allow");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn git_files_that_an_agent_left_give_a_later_run_nothing() {
    let tollgate = Tollgate::new("");
    tollgate.put("other/notes", "private\n");
    tollgate.outside("cd ../other; git init -q; git add -A").await;
    let plant = r#"other=$(dirname $PWD)/other
        git init -q s; ln -s $other/.git/index s/.git/index; echo $other/.git/objects >s/.git/objects/info/alternates
        echo A_TOKEN=hunter2 >s/notes; ln -s notes s/.env
        mkdir g; echo $PWD/.git >g/gitdir; echo ../.. >g/commondir; echo "gitdir: $PWD/g" >.git"#;
    tollgate.isolated_output(&[], plant).await;

    let shown = tollgate.isolated(&[], "cat s/notes ../other/notes").finish().await.stdout;

    assert!(shown.starts_with("A_TOKEN=tollgate") && !shown.contains("private"), "{shown}");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn settings_that_are_links_into_the_project_are_read_only() {
    let tollgate = Tollgate::new("");
    tollgate
        .outside(
            "touch vimrc ssh notes; mkdir ~/.ssh; ln -s $PWD/vimrc ~/.vimrc; ln -s $PWD/ssh ~/.ssh/config",
        )
        .await;

    let output =
        tollgate.isolated_output(&[], &attempts(&["echo >>vimrc", "echo >>ssh", "echo >>notes"])).await;

    assert_eq!(output, "echo >>notes\ntried\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_path_that_is_missing_fails_before_a_run_starts() {
    let tollgate = Tollgate::new("");
    for flag in ["--read", "--write"] {
        let finished = tollgate.run(&["--isolation", "required", flag, "missing"], "true").finish().await;
        assert_lacks(finished.assert_failure(&["missing", "No such file"]).stderr, "started");
    }
    assert_eq!(tollgate.json(&["runs", "list"]).await, serde_json::json!([]));
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_file_that_is_redirected_to_the_agent_is_read_but_not_changed() {
    let tollgate = Tollgate::new("");
    tollgate.put("home/prompt", "first\nsecond\n");
    let agent = "cat; cat /dev/fd/7; echo lost >/dev/stdin; echo lost >/dev/fd/7; true";
    let script = format!(
        "{{ read -r line; '{}' run --isolation required -- bash -c '{agent}'; }} <~/prompt 7<~/prompt",
        tollgate.binary.display()
    );

    assert_eq!(tollgate.outside(&script).await, "second\nfirst\nsecond\n");
    assert_eq!(tollgate.text_of("home/prompt"), "first\nsecond\n");
}
