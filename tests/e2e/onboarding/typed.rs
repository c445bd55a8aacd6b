//! Configs and `.env` files as people type and paste them.

use std::collections::BTreeMap;
use std::fs;

use tollgate::config::dotenv;
use tollgate::config::environment::Environment;
use tollgate::config::source::read_text;

use crate::support::*;

#[tokio::test]
async fn urls_dollars_and_times_read_as_they_were_meant() {
    for ttl in ["90m", "1h30m", "1h 30m", "1.5h", "90 Minutes"] {
        let tollgate = Tollgate::new(&format!(
            "limits = {{ budget_usd = '$7.50', ttl = '{ttl}' }}
             rule = [{{ action = 'Allow', host = ' https://API.test/ ' }}]"
        ));
        let id = tollgate.json(&["runs", "create"]).await["id"].as_str().unwrap().to_owned();
        let run = tollgate.json(&["runs", "show", &id]).await;
        let time = |field: &str| humantime::parse_rfc3339(run[field].as_str().unwrap()).unwrap();
        let life = time("deadline").duration_since(time("created_at")).unwrap();
        assert_eq!(((life.as_secs() + 30) / 60, run["budget_usd"].as_f64()), (90, Some(7.5)), "{ttl}");
        assert_eq!(tollgate.explain("GET", "https://api.test/x").await["verdict"], "allow");
    }
}

#[tokio::test]
async fn paths_start_at_home_or_at_the_config() {
    let tollgate = Tollgate::new(
        "upstream.ca_files = ['~/a.pem', '$HOME/a.pem', '${HOME}/a.pem', 'home/a.pem', './home/a.pem']",
    );
    tollgate.cli(&["check"]).await.assert_failure(&["home/a.pem"]);
    fs::write(tollgate.path("home/a.pem"), origin_ca()).unwrap();
    tollgate.cli(&["check", "--config", "../tollgate.toml"]).await.assert_success();
}

#[tokio::test]
async fn what_cannot_be_read_is_named_with_its_line() {
    let tollgate = Tollgate::new("");
    for (line, cause) in [
        ("ttl = 3600", "write it like 30s"),
        ("ttl = 90m", "must be quoted"),
        ("budget_usd = $5", "must be quoted"),
        ("budget_usd = '5,50'", "write it like 5 or 0.25"),
        ("ttl = “8h”", "curly quotes"),
        ("ttl =\u{a0}'8h'", "no-break space"),
        ("```toml", "Markdown fence"),
    ] {
        tollgate.write_config(format!("[limits]\n{line}\n"));
        tollgate.cli(&["check"]).await.assert_failure(&["tollgate.toml:2:", cause]);
    }
}

#[test]
fn a_comment_after_an_empty_value_is_not_a_key() {
    let file = dotenv::parse("A= # yours goes here\nB=#1\nC=\u{a0}'x\\\\'\nD='y'", &Environment::default());
    let values: Vec<_> = file.entries.iter().map(|entry| entry.value.as_str()).collect();
    assert_eq!(values, ["", "#1", "x\\", "y"]);
}

const ODD_ENV_FILES: &[&str] = &[
    "\u{feff}A=1\r\nexport B=2\r\n\r\n# note\r\n",
    "A=1\rB=2\r",
    "  export \t A = one two  \nexport=1\nexportB=2",
    "A= # note\nB=#value\nC=x # note\nD=x#y\nE=\t#note\nF=x\t# a # b",
    "A='x' # note\nB=\"x\"# note\nC='x # y'\nD=it's\nE=say \"hi\"",
    r#"A="a\nb\tc\\n\"\'\a\b\f\v\r\x41\q""#,
    r"A='a\nb\\c\'d'",
    "A='ends in \\\\'\nB='next'",
    "A=\"ends in \\\\\"\nB=\"next\"",
    r"A=C:\new\table",
    "A=\"l1\nl2\"\nB='l1\r\nl2'\nC=\"l1\\\nl2\"",
    "A=\"open\nB=2",
    "A=\"x\" junk\nB=2",
    "A=\"x\"\"y\"\nB='x''y'",
    "not a line\nA=1\n=2\nB: 3\nC",
    "'A'=1\n'B C'=2\n\"D\"=3\nE.F-G=4\n'H=5",
    "A=1\nA=2\nB=\nC=''\nD==\nE=a=b==",
    "A=1\nB=${A}$A${Z}${Z:-z}${A:-z}\nC='${A}'\nD=\"\\${A}\"\nE=${A\nF=${A:x}\nG=$$pa$s",
    "OUTER=file\nA=${OUTER}",
    "A=\nB=${A:-default}\nC=${LATER}\nLATER=1",
    "A\u{a0}=\u{a0}x\u{a0}\n\u{a0}B=x\u{a0}# note\nC=\u{a0}'q'\u{a0}",
    "A=Zürich 👩‍🔬\nÄ=“curly”\nB=`tick`",
    "A=1 \\\nB=2\n;C=3\n[section]\nset D=4",
];

#[tokio::test]
#[ignore = "needs python-dotenv"]
async fn env_files_read_as_in_python_dotenv() {
    const READ: &str = "import json, sys; from dotenv.main import DotEnv
values = DotEnv(sys.argv[1], override=False, encoding='utf-8').dict()
print(json.dumps({name: value for name, value in values.items() if value is not None}))";
    let outer = [("OUTER", "outer")];
    let tollgate = outer.iter().fold(Tollgate::new(""), |tollgate, (name, value)| tollgate.env(name, value));
    let (path, mut differences) = (tollgate.path("work/odd.env"), Vec::new());
    for text in ODD_ENV_FILES {
        fs::write(&path, text).unwrap();
        let python = tollgate.other_command(tool("config", "python"), &["-c", READ, "odd.env"]);
        let python = Process::spawn(python).finish().await.assert_success();
        let theirs: BTreeMap<String, String> = serde_json::from_value(python.json()).unwrap();
        let file = dotenv::parse(&read_text(&path).unwrap(), &Environment::from(outer));
        let ours: BTreeMap<_, _> = file.entries.into_iter().map(|entry| (entry.name, entry.value)).collect();
        if ours != theirs || file.bad_line.is_some() != python.stderr.contains("could not parse") {
            differences.push(format!("{text:?}\n  here: {ours:?} {:?}\n  there: {theirs:?}", file.bad_line));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
