//! Where there are no namespaces, the command does not start until the user says so.

use crate::support::*;

/// Runs the rest of the line where no further user namespace can be made.
const RESTRICTED: &str =
    "unshare --map-root-user sh -c 'echo 0 >/proc/sys/user/max_user_namespaces && exec \"$@\"' sh";

async fn run_restricted(tollgate: &Tollgate, flags: &str) -> Finished {
    let script = format!("{RESTRICTED} {:?} run {flags} -- echo ran", tollgate.binary);
    Process::spawn(tollgate.other_command("sh", &["-c", &script])).finish().await
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn with_no_terminal_it_takes_a_flag_or_the_config() {
    let mut tollgate = Tollgate::new("");
    for flags in ["", "--isolation auto", "--isolation required"] {
        let refused = run_restricted(&tollgate, flags).await.assert_code(125);
        assert_eq!(refused.stdout, "");
        assert_contains(&refused.stderr, "sysctl -w user.max_user_namespaces=");
        assert_eq!(refused.stderr.contains("add --isolation off"), !flags.ends_with("required"));
    }
    assert_eq!(run_restricted(&tollgate, "--isolation off").await.stdout, "ran\n");
    tollgate.configure("isolation.mode = 'off'");
    assert_eq!(run_restricted(&tollgate, "").await.stdout, "ran\n");
    run_restricted(&tollgate, "--isolation auto").await.assert_code(125);
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn on_a_terminal_the_person_is_asked() {
    let tollgate = Tollgate::new("");
    let run = format!("{RESTRICTED} {:?} run -- touch ran; echo status $?", tollgate.binary);

    let mut declined = tollgate.on_terminal(&run, "");
    declined.answer("[y/N]", "").await;
    declined.shows("status 125").await;
    assert!(!tollgate.path("work/ran").exists());
    let mut accepted = tollgate.on_terminal(&run, "");
    accepted.answer("[y/N]", "y").await;
    accepted.shows("status 0").await;

    assert!(tollgate.path("work/ran").exists());
    let start = tollgate.audit().await.into_iter().find(|record| record["kind"] == "run_started").unwrap();
    assert_eq!([&start["isolated"], &start["contained"]], [false, false]);
    assert_contains(start["message"].as_str().unwrap(), "not isolated: cannot make namespaces");
}

#[tokio::test]
async fn with_isolation_off_the_run_says_what_is_unprotected() {
    let tollgate = Tollgate::new("");
    let finished = tollgate.run(&["--isolation", "off"], "true").finish().await.assert_success();
    assert_contains(finished.stderr, "the agent is not isolated, so its code can go round the proxy");
}

#[tokio::test]
#[ignore = "needs apparmor_parser"]
async fn the_apparmor_profile_names_this_one_binary_and_parses() {
    let tollgate = Tollgate::new("");
    let binary = tollgate.path("my tools/tollgate");
    let copy = format!("mkdir '../my tools'; cp {:?} {binary:?}; {binary:?} apparmor", tollgate.binary);
    let profile = tollgate.outside(&copy).await;
    assert_contains(&profile, &format!("profile tollgate {binary:?} flags=(unconfined) {{\n  userns,\n}}"));

    let parser = tool("apparmor", "apparmor_parser");
    let base = format!("--base={}", parser.replace("bin/apparmor_parser", "etc/apparmor.d"));
    let parses = async |text: &str| {
        tollgate.put("work/profile", text);
        let flags = ["--skip-kernel-load", "--skip-cache", "--config-file=/dev/null", &base, "profile"];
        Process::spawn(tollgate.other_command(&parser, &flags)).finish().await.code == Some(0)
    };
    assert!(parses(&profile).await);
    assert!(!parses(&profile.replace("userns", "usernames")).await);
}
