//! A grant for a push, tried with the packs that git makes.

use super::*;

#[tokio::test]
#[ignore = "needs git"]
async fn a_push_covers_more_commits_on_its_ref_and_no_force() {
    for (format, deltas) in [("sha1", "--delta-base-offset"), ("sha256", "")] {
        let gate =
            Gateway::with("rule = [{ action = 'allow', host = 'api.test' }]", &Origin::ok().await).await;
        // With long messages that are alike, git stores commits as deltas.
        let script = format!(
            "git init -q --object-format={format}
             commit() {{ git -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m \"$(seq 500) $1\"; git rev-parse HEAD; }}
             for n in 0 1 2 3 4; do commit $n; done; git reset -q --hard HEAD~3; commit amended"
        );
        let ids = gate.outside(&script).await;
        let ids: Vec<_> = ids.lines().collect();
        let zero = "0".repeat(ids[0].len());
        let push = async |repository: &str, name: &str, old: &str, new: &str| {
            let revisions = [new.to_owned(), format!("^{old}")]
                .map(|one| if one.ends_with(&zero) { String::new() } else { one });
            gate.outside(&format!(
                "printf '%s\\n' {} | git pack-objects -q --revs --stdout {deltas} >pack",
                revisions.join(" ")
            ))
            .await;
            let line = format!("{old} {new} refs/heads/{name}\0 report-status");
            let commands = format!("{:04x}{line}0000", line.len() + 4);
            let body = [commands.as_bytes(), &std::fs::read(gate.path("work/pack")).unwrap()].concat();
            post(&format!("https://api.test/acme/{repository}.git/git-receive-pack"), body)
        };

        let covers = for_run(&gate, push("site", "fix", &zero, ids[0]).await).await;

        assert_eq!(covers, json!(["pushes that add commits to refs/heads/fix of acme/site on api.test"]));
        assert!(!is_asked(&gate, push("site", "fix", ids[0], ids[4]).await).await);
        for (what, other) in [
            ("another ref", push("site", "main", ids[0], ids[4]).await),
            ("another repository", push("other", "fix", ids[0], ids[4]).await),
            ("a deletion", push("site", "fix", ids[4], &zero).await),
            ("a rewind", push("site", "fix", ids[4], ids[1]).await),
        ] {
            assert!(is_asked(&gate, other).await, "{what}");
        }
        let forced = push("site", "fix", ids[4], ids[5]).await;
        let question = answering(&gate, &gate.agent, forced, &["deny"]).await.unwrap();
        assert_contains(question["notes"].to_string(), "may be a forced push");
        assert_eq!(question["covers"][1], "pushes that may rewrite refs/heads/fix of acme/site on api.test");
    }
}
