//! How arguments are kept and erased.

use super::*;

#[tokio::test]
async fn arguments_are_masked_bounded_and_sealed() {
    let gate = start("").await;
    let stand_in = &gate.agent.env["OPENAI_API_KEY"];
    let secrets = [
        "hunter2-by-name",
        "hunter2-in-url",
        "hunter2-flag",
        "hunter2-set",
        "0123456789abcdefghijklmnopqrstuvwxyz",
    ];
    let pem = format!("-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----", secrets[4]);
    let command = format!(
        "psql postgres://a:hunter2-in-url@db --password hunter2-flag; TOKEN=hunter2-set;first-visible; echo 'key=' && \
         second-visible ''\n# token=\"\nthird-visible ghp_{} {stand_in}",
        secrets[4]
    );
    let padding = Value::from_iter((0..9000).map(|number| (format!("padding-{number}"), Value::from("x"))));
    let mut crowded = padding.as_object().unwrap().clone();
    crowded.insert("command".into(), "fourth-visible".into());
    let calls = json!([
        ["Bash", {"command": command, "deep": [{"dbPassword": secrets[0]}], "pem": pem}],
        ["Write", {"content": "é".repeat(200_000), "file_path": "big.txt"}],
        ["Bash", crowded],
    ]);
    gate.agent.send(turn(&gate.agent, calls)).await.assert_ok();

    let steps = tool_steps(&gate, &gate.run, 3).await;
    let told = log(&gate, &[&gate.run, "--full"]).await;
    secrets.iter().chain([&stand_in.as_str()]).for_each(|it| assert_lacks(&told, it));
    for shown in
        ["first-visible", "second-visible", "third-visible ghp_*** [stand-in for ", "Run `fourth-visible`"]
    {
        assert_contains(&told, shown);
    }
    assert_eq!(steps[1]["title"], "Write big.txt");
    assert_contains(steps[1]["notes"].to_string(), "too long");
    assert!((60_000..68_000).contains(&steps[1].to_string().len()), "{}", steps[1].to_string().len());
    assert_contains(log(&gate, &[&gate.run]).await, "--full");
    assert_lacks(gate.stored_text(), "first-visible");
    assert_lacks(gate.cli(&["audit", "export"]).await.stdout, "first-visible");
}

#[tokio::test]
async fn a_real_key_in_the_arguments_is_never_kept() {
    let gate = start(ALLOW_MCP).await;
    let args = json!({"note": format!("<{OPENAI_KEY}>")});
    let line = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "save", "arguments": args}});

    crate::mcp::stdio::Client::of(&gate, "cat").assert_passes(line).await;
    gate.agent.send(mcp_call("send", &args)).await;

    let steps = tool_steps(&gate, &gate.run, 2).await;
    assert_contains(titles(&steps)[0], &format!("<{}>", "x".repeat(OPENAI_KEY.len())));
    assert_eq!([&steps[1]["title"], &steps[1]["outcome"]], ["Call the tool send on api.test/mcp", "refused"]);
}

#[tokio::test]
async fn the_summary_of_a_held_command_puts_no_secret_into_the_chain() {
    let gate = start("rule = [{ action = 'ask', tool = 'Bash' }]").await;
    let command = "deploy --password hunter2 ghp_0123456789abcdefghijklmnopqrstuvwxyz";
    let held = gate.agent.spawn(bash(&gate.agent, command));
    let id = gate.pending_approval().await;

    assert_contains(gate.cli(&["approvals", "show", &id]).await.stdout, command);
    gate.approve(&id).await;
    assert_contains(held.await.unwrap().assert_ok().text(), command);

    tool_steps(&gate, &gate.run, 1).await;
    let chain = gate.cli(&["audit", "export"]).await.assert_success().stdout;
    assert_contains(&chain, "deploy --password *** ghp_***");
    ["hunter2", "ghp_0123"].iter().for_each(|secret| assert_lacks(&chain, secret));
}

#[tokio::test]
async fn erased_arguments_are_gone_and_the_log_still_verifies() {
    let gate = start("").await;
    let (child, of_child) = gate.create_run(&gate.server, &["--parent", &gate.run]).await;
    let (other, of_other) = gate.create_run(&gate.server, &[]).await;
    for (run, agent) in [(&child, &of_child), (&other, &of_other), (&gate.run, &gate.agent)] {
        agent.send(bash(agent, "ls")).await.assert_ok();
        tool_steps(&gate, run, 1 + usize::from(*run == gate.run)).await;
    }
    let digests =
        gate.audit().await.into_iter().filter_map(|record| Some(record["arguments"].as_str()?.to_owned()));
    assert_eq!(
        std::collections::BTreeSet::from_iter(digests).len(),
        3,
        "equal arguments must not have equal digests"
    );

    gate.cli(&["audit", "erase"]).await.assert_code(2);
    gate.cli(&["audit", "erase", "--run", "run_none"]).await.assert_failure(&["there is no run"]);
    assert_eq!(gate.json(&["audit", "erase", "--older-than", "1h"]).await["records"], 0);
    assert_eq!(gate.json(&["audit", "erase", "--run", &gate.run]).await["records"], 2);

    let told = log(&gate, &[&gate.run]).await;
    assert_lacks(&told, "Run `ls`");
    assert_contains(&told, "Its arguments have been erased.");
    assert_contains(&told, "kim erased the arguments of 1 record");
    assert_contains(log(&gate, &[&other]).await, "Run `ls`");
    gate.assert_audit_verifies().await;
    assert_eq!(gate.json(&["audit", "erase", "--older-than", "1ms"]).await["records"], 1);
    assert_eq!(gate.rows_in("tool_arguments"), 0);
    gate.assert_audit_verifies().await;
}

#[tokio::test]
async fn arguments_that_were_swapped_redated_or_removed_are_noticed() {
    let first = "seq = (SELECT MIN(seq) FROM tool_arguments)";
    let last = "(SELECT sealed FROM tool_arguments ORDER BY seq DESC LIMIT 1)";
    for (sql, problem, note) in [
        (
            format!("UPDATE tool_arguments SET sealed = {last} WHERE {first}"),
            "were changed",
            "changed in the store",
        ),
        (format!("UPDATE tool_arguments SET at = 1 WHERE {first}"), "were changed", "changed in the store"),
        (format!("DELETE FROM tool_arguments WHERE {first}"), "removed outside Tollgate", "erased"),
    ] {
        let gate = start("").await;
        let calls = json!([["Bash", {"command": "rm -r ."}], ["Bash", {"command": "ls"}]]);
        gate.agent.send(turn(&gate.agent, calls)).await.assert_ok();
        tool_steps(&gate, &gate.run, 2).await;

        gate.tamper(&sql);

        assert_contains(gate.cli(&["audit", "verify"]).await.assert_code(1).stdout, problem);
        let steps = tool_steps(&gate, &gate.run, 2).await;
        assert_eq!(titles(&steps), ["Call the tool Bash", "Run `ls`"]);
        assert_contains(steps[0]["notes"].to_string(), note);
    }
}

#[tokio::test]
async fn either_retention_removes_arguments() {
    for (setting, keeps_record) in [("argument_retention", true), ("retention", false)] {
        let mut gate = start("").await;
        gate.agent.send(bash(&gate.agent, "ls")).await.assert_ok();
        tool_steps(&gate, &gate.run, 1).await;

        gate.reconfigure(&format!("audit.{setting} = '1s'")).await;

        until("the arguments to go", || gate.rows_in("tool_arguments") == 0).await;
        assert_eq!(log(&gate, &[&gate.run]).await.contains("Call the tool Bash"), keeps_record);
        gate.assert_audit_verifies().await;
    }
}

#[tokio::test]
async fn a_setting_turns_it_off() {
    let gate = start(&format!("audit.tool_arguments = false\n{ALLOW_MCP}")).await;

    gate.agent.send(bash(&gate.agent, "ls")).await.assert_ok();
    gate.agent.send(mcp_call("search", &json!({"q": "tolls"}))).await.assert_ok();

    let steps = tool_steps(&gate, &gate.run, 1).await;
    assert_eq!(titles(&steps), ["Call the tool search on api.test/mcp"]);
    assert_eq!(steps[0]["notes"], json!(["Its arguments were not recorded."]));
    assert_eq!(gate.rows_in("tool_arguments"), 0);
}

#[tokio::test]
async fn arguments_outlast_a_rotation_of_the_store_key_also_those_of_a_call_that_waits_through_it() {
    const NEW: &str = "the key that takes the place of the shared one";
    let origin = Origin::ok().await;
    let rules = "rule = [{ action = 'allow', host = 'api.test' }, { action = 'allow', tool = 'read' }]";
    let mut tollgate = Tollgate::new(rules).route("api.test:443", &origin);
    tollgate.put("shared.key", "the key that the replicas of a test share");
    tollgate.put("next.key", NEW);
    tollgate.always("store.key.file = 'shared.key'");
    let without_next = tollgate.config_text();
    tollgate.always("store.next_key.file = 'next.key'");
    let gate = tollgate.start().await;
    gate.agent.send(mcp_call("read", &json!({"when": "before"}))).await.assert_ok();
    let held = gate.agent.spawn(mcp_call("deploy", &json!({"when": "during"})));
    let id = gate.pending_approval().await;

    gate.cli(&["store", "rotate-key"]).await.assert_success();
    gate.approve(&id).await;
    held.await.unwrap().assert_ok();
    gate.put("shared.key", NEW);
    gate.write_config(&without_next);

    let steps = tool_steps(&gate, &gate.run, 2).await;
    assert_contains(titles(&steps)[0], "before");
    assert_contains(titles(&steps)[1], "during");
    gate.assert_audit_verifies().await;
}
