use clap::Command;

use crate::support::*;

/// Each visible command, with the words that call it.
fn walk(command: &Command, words: String) -> Vec<(String, &Command)> {
    let below = command.get_subcommands().filter(|command| !command.is_hide_set());
    let below: Vec<_> = below.flat_map(|sub| walk(sub, format!("{words} {}", sub.get_name()))).collect();
    [vec![(words, command)], below].concat()
}

#[test]
fn every_command_has_an_example_that_parses() {
    let tree = tollgate::cli::tree();
    let word = regex::Regex::new(r"'[^']*'|\S+").unwrap();
    for (words, command) in walk(&tree, "tollgate".into()) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let examples: Vec<_> = help.lines().filter_map(|line| Some(&line[line.find(&words)?..])).collect();
        assert!(help.contains("Example") && !examples.is_empty(), "`{words} --help` has no example");
        for example in examples {
            let call = example.split([')', '>', '|', '&']).next().unwrap();
            let parsed = tree
                .clone()
                .try_get_matches_from(word.find_iter(call).map(|it| it.as_str().trim_matches('\'')));
            assert!(parsed.is_ok(), "{example}: {parsed:?}");
        }
    }
}

#[tokio::test]
async fn completions_offer_commands_and_flags_but_nothing_hidden() {
    let tollgate = Tollgate::new("");
    for shell in ["zsh", "fish", "bash"] {
        let script = tollgate.cli(&["completions", shell]).await.assert_success().stdout;
        assert_contains(&script, "approvals");
        assert_lacks(&script, "internal-isolate");
        std::fs::write(tollgate.path("work/script"), script).unwrap();
    }
    let press_tab = ". ./script; COMP_WORDS=(tollgate run --bud); COMP_CWORD=2; _tollgate tollgate --bud run; echo $COMPREPLY";
    let offered = Process::spawn(tollgate.other_command("bash", &["-c", press_tab])).finish().await;
    assert_eq!(offered.stdout, "--budget\n");
}

#[tokio::test]
async fn colour_is_for_terminals_that_want_it() {
    const YELLOW: &str = "\x1b[1m\x1b[33mwarning: \x1b[0m";
    let tollgate = Tollgate::new(r#"test = [{ request = "GET https://a.test/", tool = "\u001b[2J", expect = "allow" }]
        rule = [{ action = 'deny', host = [] }, { action = 'allow', host = 'a.test' }, { action = 'deny', tool = '*' }]"#)
    .env("TERM", "xterm");
    assert_lacks(tollgate.cli(&["check"]).await.stdout, "\x1b");

    let terminal = tollgate.on_terminal("NO_COLOR=1 tollgate check; tollgate check; echo done", "");
    until("both checks", || terminal.text().contains("done")).await;
    let screen = terminal.screen();
    let rows = screen.rows(0, 120).zip(0..).filter(|(text, _)| text.starts_with("warning: "));
    let colours: Vec<_> = rows.map(|(_, row)| screen.cell(row, 0).unwrap().fgcolor()).collect();
    assert_eq!(colours, [vt100::Color::Default, vt100::Color::Idx(3)]);

    let forced = tollgate.env("CLICOLOR_FORCE", "1");
    let shown = forced.cli(&["check"]).await.stdout;
    assert_contains(&shown, YELLOW);
    assert_contains(&shown, "[2J");
    assert_lacks(&shown, "\x1b[2J");
    assert_lacks(forced.cli(&["check", "--json"]).await.stdout, "\x1b");
}
