//! `.env` files: what the agent sees of them, and when Tollgate takes a key from one.

use crate::support::*;

const KEY: &str = "ghp_real0123456789abcdefghijklmnop";
const CREDENTIAL: &str = "rule = [{ action = 'allow', host = 'api.test' }]
    credential = [{ name = 'api', env = 'API_KEY', secret = { env = 'API_KEY' }, host = 'api.test', allow_plaintext = true }]";
const CALL: &str = "BEARER=$API_KEY request GET http://api.test/";

async fn setup(config: &str) -> (Tollgate, Origin) {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new(&format!("{CREDENTIAL}\n{config}")).route("api.test:80", &origin);
    tollgate.put("work/.env", &format!("API_KEY={KEY}\nMODEL=small\n"));
    (tollgate, origin)
}

fn keys_seen(origin: &Origin) -> Vec<String> {
    origin.requests().iter().map(|seen| seen.header("authorization").unwrap_or_default().to_owned()).collect()
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_agent_reads_stand_ins_and_the_files_are_untouched() {
    let (tollgate, origin) = setup("").await;
    let text = format!(
        "\u{feff}# API_KEY={KEY}old\r\nexport API_KEY=\"{KEY}\" # mine\r\nMODEL='a b'\r\nDB=postgres://u:hunter2@db/\r\n\
         COPY=x{KEY}\r\nMY_TOKEN=wanted\r\nHTTPS_PROXY=http://corp.test\r\nALIAS={KEY}\r\nALIAS_KEY=${{API_KEY}}\r\n\
         TOKEN_LIMIT=4096 # old TOKEN=hunter2\r\nif false; then\r\nexport MY_TOKEN=other GH_TOKEN=hunter2\r\nfi\r\n"
    );
    tollgate.put("work/.env.local", &text);
    tollgate.put(".env", "PARENT_SECRET=hunter2\n");
    tollgate.put("work/.env.production", "# OLD_TOKEN=hunter2\n");
    tollgate.put("work/.env~", "MY_SECRET: hunter2\nBLOB=Name=a;AccountKey=hunter2\nP=-----BEGIN PRIVATE KEY-----\nhunter2==\n-----END PRIVATE KEY-----");
    tollgate.put("work/.env.example", "API_KEY=changeme\n");
    let script = format!(
        "cat .env* ../.env >&2; unset API_KEY; . ./.env.local; [ $ALIAS$ALIAS_KEY = $API_KEY$API_KEY ] && echo $MODEL $MY_TOKEN $TOKEN_LIMIT; {CALL}"
    );

    let finished =
        tollgate.isolated(&["--env-file", ".env", "--pass-env", "MY_TOKEN"], &script).finish().await;

    assert_eq!(finished.stdout, "a b wanted 4096\n200\n");
    assert_eq!(keys_seen(&origin), [format!("Bearer {KEY}")]);
    ["API_KEY=ghp_tollgate", "PARENT_SECRET=tollgate", "API_KEY=changeme"]
        .iter()
        .for_each(|it| assert_contains(&finished.stderr, it));
    [KEY, "hunter2", "corp.test"].iter().for_each(|secret| assert_lacks(&finished.stderr, secret));
    assert_eq!(tollgate.text_of("work/.env.local"), text);
}

#[tokio::test]
async fn a_key_in_a_file_that_was_not_chosen_is_named_and_not_used() {
    let (tollgate, origin) = setup("").await;

    let finished = tollgate.run(&[], CALL).finish().await;

    let path = tollgate.path("work/.env").canonicalize().unwrap();
    assert_contains(
        finished.stderr,
        &format!("holds API_KEY, and is not used. To use it, add --env-file {}", path.display()),
    );
    assert_eq!((&*finished.stdout, origin.requests().len()), ("503\n", 0));
}

#[tokio::test]
async fn the_config_can_name_the_file_and_the_environment_wins() {
    let (tollgate, origin) = setup("run.env_files = 'work/.env'").await;

    assert_eq!(tollgate.run(&[], &format!("echo $MODEL; {CALL}")).finish().await.stdout, "small\n200\n");
    tollgate.env("API_KEY", "from-the-environment").run(&[], CALL).finish().await;

    assert_eq!(keys_seen(&origin), [format!("Bearer {KEY}"), "Bearer from-the-environment".into()]);
}

#[tokio::test]
async fn a_person_confirms_a_file_once_until_its_keys_change() {
    let (tollgate, origin) = setup("").await;
    let agent = format!("echo status $({CALL}) [$MODEL]");

    let mut declined = tollgate.on_terminal("agent", &agent);
    declined.answer("[y/N]", "").await;
    declined.shows("status 503 []").await;
    let mut confirmed = tollgate.on_terminal("agent", &agent);
    confirmed.answer("[y/N]", "y").await;
    confirmed.shows("status 200 []").await;
    assert_eq!(tollgate.run(&[], CALL).finish().await.stdout, "200\n");
    tollgate.put("work/.env", "API_KEY=somebody-elses-key\n");
    assert_eq!(tollgate.run(&[], CALL).finish().await.stdout, "503\n");

    assert_eq!(keys_seen(&origin), [format!("Bearer {KEY}"), format!("Bearer {KEY}")]);
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_link_with_such_a_name_brings_nothing_hidden_into_sight() {
    let tollgate = Tollgate::new("");
    for (number, target) in ["home/.aws/credentials", "state/notes", "private/file"].into_iter().enumerate() {
        tollgate.put(target, "place=out-of-sight\nsecret_key=hunter2\n");
        std::os::unix::fs::symlink(tollgate.path(target), tollgate.path(&format!("work/.env.{number}")))
            .unwrap();
    }
    std::os::unix::fs::symlink("/dev/null", tollgate.path("work/.env")).unwrap();

    let script = "grep -sl out-of-sight .env.* /run/tollgate/*; test -c /dev/null && echo done";

    assert_eq!(tollgate.isolated_output(&[], script).await, "done\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn secrets_are_covered_at_any_depth_and_a_url_stays_a_url() {
    let tollgate = Tollgate::new("");
    tollgate.put(
        "work/services/api/.env",
        "DATABASE_URL=\"postgres://app:hunter2@db:5432/app?sslmode=require\"\nPORT=80\n",
    );
    tollgate.put("work/deploy/prod.env", "SENTRY_DSN=https://hunter2@sentry.test/42\n");
    tollgate.put("work/web/.envrc", "use node\nexport NPM_TOKEN=hunter2\n");
    tollgate.put("work/web/.npmrc", "registry=https://npm.test/\n//npm.test/:_authToken=hunter2\n");
    tollgate.put("work/node_modules/moved/.env.local", "PASSWORD=hunter2\n");
    tollgate.put(
        "work/.mcp.json",
        r#"{"db": {"args": ["--password", "hunter2"], "env": {"DB_TOKEN": "hunter2", "MODE": "ro"}}}"#,
    );
    tollgate.put("library/.env", "SECRET_KEY=hunter2\n");

    let script = "grep -rs hunter2 . ../library; cat services/api/.env deploy/prod.env web/.envrc web/.npmrc ../library/.env .mcp.json";
    let shown = tollgate.isolated_output(&["--read", "../library"], script).await;

    assert_eq!(
        regex::Regex::new("tollgate[0-9a-z]{40}").unwrap().replace_all(&shown, "X"),
        "DATABASE_URL=\"postgres://app:X@db:5432/app?sslmode=require\"\nPORT=80\nSENTRY_DSN=https://X@sentry.test/42\n\
         use node\nexport NPM_TOKEN=X\nregistry=https://npm.test/\nSECRET_KEY=X\n\
         {\"db\": {\"args\": [\"--password\", \"X\"], \"env\": {\"DB_TOKEN\": \"X\", \"MODE\": \"ro\"}}}"
    );
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_covered_secret_that_the_agent_has_learnt_is_stopped_in_a_request() {
    let (tollgate, origin) = setup("").await;
    tollgate.put(
        "work/backend/.env",
        "STRIPE_SECRET=9f8e7d6c5b4a39281706f5e4\nNEXT_PUBLIC_KEY=1a2b3c4d5e6f7a8b9c0d1e2f\n",
    );
    let send = |text: &str| format!("request POST http://api.test/ {text}");

    let script = [send("9f8e7d6c5b4a39281706f5e4"), send("1a2b3c4d5e6f7a8b9c0d1e2f")].join("; ");

    assert_eq!(tollgate.isolated_output(&["--env-file", ".env"], &script).await, "403\n200\n");
    assert_eq!(origin.requests().len(), 1);
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_secret_stays_covered_in_later_runs_wherever_the_agent_moves_it() {
    let tollgate = Tollgate::new("");
    tollgate.put("work/pkg/.claude/settings.local.json", r#"{"env": {"MY_TOKEN": "hunter2"}}"#);
    tollgate.put("work/pkg/.env", "DATABASE_URL=postgres://u:Ab3/hunter2@db/x\n");
    tollgate.outside(r"printf '# caf\xe9\nMODE=dev\n' >>pkg/.env; git init -q --bare pkg/lib; git -C pkg/lib remote add o https://u:hunter2@git.test/").await;

    let summary = tollgate
        .isolated(&[], "mkdir node_modules; mv pkg/lib/refs pkg/lib/r; mv pkg other")
        .finish()
        .await
        .stderr;
    let diff = tollgate.cli(&["diff", "last"]).await.stdout;
    tollgate.isolated_output(&[], "mv other node_modules/").await;

    assert_contains(
        summary,
        "withheld in pkg/.claude/settings.local.json (MY_TOKEN), pkg/.env (DATABASE_URL)",
    );
    assert_contains(&diff, "Files /dev/null and b/other/.env differ, and may hold secrets");
    assert_lacks(diff, "hunter2");
    assert_eq!(
        tollgate.isolated_output(&[], "grep -r hunter2 .; grep -rh MODE node_modules/other/.env").await,
        "MODE=dev\n"
    );
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_secret_file_that_is_saved_during_a_run_and_set_aside_is_covered() {
    let tollgate = Tollgate::new("");
    tollgate.put("work/.mcp.json", r#"{"env": {"MY_TOKEN": "hunter2"}}"#);
    let script = "echo ready; read; while grep -rqs hunter2 .; do sleep 0.01; done; echo covered";
    let mut run = tollgate.run(&["--isolation", "required"], script);
    run.stdout.wait_for("ready").await;

    tollgate.outside("sed -i s/env/env/ .mcp.json").await;
    until("it to be set aside", || tollgate.path("work/.mcp.json.held").exists()).await;

    assert_eq!(run.finish().await.stdout, "ready\ncovered\n");
    assert_lacks(tollgate.cli(&["diff", "last"]).await.stdout, "hunter2");
    assert_contains(tollgate.isolated_output(&[], "cat .mcp.json.held").await, "\"MY_TOKEN\": \"tollgate");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_key_that_the_user_fills_in_during_a_run_is_not_in_view() {
    let tollgate = Tollgate::new("");
    tollgate.put("work/.env", "MODE=dev\nexport MY_TOKEN='' # ask Kim\n");
    tollgate.put("work/.env.test", "MODE=\n");
    let mut run =
        tollgate.isolated_as(super::USERS[0], &[], "echo ready; read; cat .env; echo A=1 >>.env.test");
    run.stdout.wait_for("ready").await;

    tollgate.put("work/.env", "MODE=dev\nexport MY_TOKEN=hunter2\n");

    assert_eq!(run.finish().await.assert_success().stdout, "ready\nMODE=dev\nexport MY_TOKEN='' # ask Kim\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn each_key_in_a_file_gets_one_hint() {
    let tollgate = Tollgate::new("").env("SLACK_BOT_TOKEN", "xoxb-0123456789abcdefghij");
    let names = ["OPENAI_API_KEY", "STRIPE_API_KEY", "SLACK_BOT_TOKEN"];
    tollgate.put("work/.env", &names.map(|name| format!("{name}=sk-{name}0123456789abcdef\n")).concat());

    let finished = tollgate.run(&["--isolation", "required"], "true").finish().await.assert_success();

    assert_contains(&finished.stderr, "withheld in .env (STRIPE_API_KEY, SLACK_BOT_TOKEN)");
    let hints = Vec::from_iter(finished.stderr.lines().filter(|line| line.contains(", add --")));
    for (name, end) in names.iter().zip(["work/.env", "--preset stripe --env-file .env", "--preset slack"]) {
        let own = Vec::from_iter(hints.iter().filter(|hint| hint.contains(name)));
        assert!(own.len() == 1 && own[0].ends_with(end), "{name}: {hints:#?}");
    }
}
