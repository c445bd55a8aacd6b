//! Which commands are found in a shell tool's call.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;
use tollgate::tool::call::{ToolCall, ToolSource};
use tollgate::tool::shell::{Script, quoted, script_of};

fn lines(script: &Script) -> Vec<String> {
    script.commands.iter().map(|words| words.join(" ")).collect()
}

#[test]
fn each_agent_s_way_to_pass_a_command_is_known() {
    let script = |name: &str, args| script_of(&ToolCall::new(name, ToolSource::Model, "", args));
    let text = "git status && ls 'a b'";
    for (name, args) in [
        ("Bash", json!({ "command": text, "description": "Look" })),
        ("exec_command", json!({ "cmd": text, "workdir": "/p" })),
        ("shell", json!({ "command": ["bash", "-lc", text] })),
        ("shell", json!({ "commands": ["git status", "ls a\\ b"] })),
        ("run_shell_command", json!({ "command": text })),
        ("Execute-Command", json!({ "command": text, "env": null })),
        ("shell_run", json!({ "commands": text })),
    ] {
        let script = script(name, args).unwrap();
        assert_eq!(script.commands, [["git", "status"], ["ls", "a b"]], "{name}");
        assert!(script.is_plain, "{name}");
    }
    assert_eq!(
        script("shell", json!({ "command": ["echo", "a; $(b)"] })).unwrap().commands,
        [["echo", "a; $(b)"]]
    );
    for args in [
        json!({ "command": "ls", "env": { "LD_PRELOAD": "x.so" } }),
        json!({ "command": "ls", "cmd": "rm x" }),
        json!({ "cmd": "ls", "shell": "./evil" }),
        json!({ "command": ["./bash", "-lc", "ls"] }),
    ] {
        assert!(!script("shell", args.clone()).unwrap().is_plain, "{args}");
    }
    assert_eq!(script("str_replace_editor", json!({ "command": "view" })), None);
    assert_eq!(script("PowerShell", json!({ "command": "ls" })), None);
}

#[test]
fn a_command_is_seen_wherever_it_stands() {
    for text in [
        "echo $(rm x)",
        "echo \"`rm x`\"",
        "cat <(rm x)",
        "A=$(rm x) ls",
        "A=1 rm x",
        "(rm x)",
        "rm x &",
        "rm >log x",
        "ls && rm 2>&1 x",
        "if true; then rm x; fi",
        "f() { rm x; }",
        "eval 'rm x'",
        "bash -ec 'r\"m\" x'",
        "sudo -u me env A=1 timeout 5 rm x",
        "find . -exec rm x",
        "find . -exec ls ';' -exec rm x",
        "flock lock rm x",
        "flock -w 5 lock -c 'rm x'",
        "chroot /mnt rm x",
        "watch 'A=1 rm x'",
        "env A='b c' rm x",
        "env -S 'A=1 rm x'",
        "cat <<E\n$(rm x)\nE",
        "cat <<E\n`rm x`\nE",
        "r\\\nm x",
    ] {
        let script = Script::parse(text);
        assert!(!script.is_plain && lines(&script).contains(&"rm x".into()), "{script:?}");
    }
    for text in ["$X x", "/bin/r? x", "echo rm x | sh", "eval \"$X\"", "ls 'open"] {
        assert!(Script::parse(text).is_opaque, "{text}");
    }
}

#[test]
fn only_what_cannot_write_or_run_is_read_only() {
    let reads = "ls -la; git status; git log --oneline -5; git diff HEAD~1 -- src; cat a | sort -rn | uniq -c; \
        find . -name '*.py' -mtime -2; rg -n foo src; sed -n 1,20p a; git branch -a; cd src && ls # look";
    for text in reads.split("; ").chain([reads.split("; cd").next().unwrap()]) {
        assert!(Script::parse(text).is_read_only, "{:?}", Script::parse(text));
    }
    let others = "git -c core.pager=x log; git diff --output=x; git diff --out=x; git diff --ext-diff; git branch x; \
        git branch -D x; git -C x status; cd x && git status; find . -delete; find . -fprint x; rg --pre x y; rg -z y; \
        sort -o x; sort -ro x; sort --compress-program=x; uniq a b; sed -n 1p -i a; sed -n 1wx a; PATH=. ls; ./ls; \
        ls > x; ls $X; sort *; ls\nrm x; ls\n\\rm x; ls #\nrm x; ls a#b&&rm x; ls\rrm; date -s now; env ls; ";
    for text in others.split("; ") {
        assert!(!Script::parse(text).is_read_only, "{text:?}");
    }
}

#[test]
fn a_script_over_a_limit_is_opaque() {
    for (piece, times) in
        [("$(", 50_000), ("((", 50_000), ("ls;", 2000), ("eval ", 100), ("cat <<E ", 500), ("a", 200_000)]
    {
        let script = Script::parse(&piece.repeat(times));
        assert!(script.is_opaque && !script.is_plain, "{piece}");
    }
    assert!(Script::parse(&format!("{}ls{}", "echo $(".repeat(5000), ")".repeat(5000))).is_opaque);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(19), failure_persistence: None, ..Config::with_cases(500) })]

    #[test]
    fn quoted_words_come_back_as_they_were(
        commands in prop::collection::vec(prop::collection::vec("[ -~é\n]{0,8}", 0..4), 1..4),
        joint in prop::sample::select(vec![" && ", "||", " | ", ";", "\n"]),
    ) {
        let commands: Vec<Vec<String>> = commands.into_iter().map(|words| [vec!["x".into()], words].concat()).collect();
        let typed = commands.iter().map(|words| words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" "));
        let script = Script::parse(&typed.collect::<Vec<_>>().join(joint));
        prop_assert!(script.is_plain, "{script:?}");
        prop_assert_eq!(script.commands, commands);
    }

    #[test]
    fn no_noise_hides_a_command_from_a_plain_script(noise in "[a \t\n\\\\$`(){}<>|&;=!*é-]{0,8}") {
        let script = Script::parse(&format!("ls {noise} ; zz"));
        prop_assert!(!script.is_plain || lines(&script).last().is_some_and(|last| last == "zz"), "{script:?}");
    }
}
