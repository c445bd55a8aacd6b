//! What an agent sends.

use serde_json::json;

use super::*;

type Input = fn(&Agent, usize) -> Call;

const QUICK: &[Limit<Input>] = &[
    Limit {
        what: "values in JSON that a rule reads",
        sizes: [250_000, 250_001, 4_000_000],
        input: |_, values| judged(full(list("0", values - 1))),
        refusal: ["400 bad_request", "250000 JSON values"],
    },
    Limit {
        what: "the depth of JSON that a rule reads",
        sizes: [127, 128, 100_000],
        input: |_, depth| judged(full(format!("{}0{}", "[".repeat(depth), "]".repeat(depth)))),
        refusal: ["403 policy_denied", ""],
    },
    Limit {
        what: "layers of compression",
        sizes: [2, 3, 100],
        input: |_, layers| {
            let (body, encoding) = layered(layers);
            judged(body).header("content-encoding", &encoding)
        },
        refusal: ["400 bad_request", "more than 2 times"],
    },
    Limit {
        what: "the bits of a zstd window",
        sizes: [23, 24, 31],
        input: |_, power| judged(full(zstd_with_window(power))).header("content-encoding", "zstd"),
        refusal: ["400 bad_request", "too much memory"],
    },
    Limit {
        what: "tool calls",
        sizes: [256, 257, 10_000],
        input: |_, calls| post_json("https://api.test/graphql", list(r#"{"query":"mutation{a}"}"#, calls)),
        refusal: ["413 too_large", "256 tool calls"],
    },
    Limit {
        what: "a GraphQL document",
        sizes: [MIB, MIB + 1, 4 * MIB],
        input: |_, size| {
            post_json("https://api.test/graphql", json!({"query": "{a}".to_owned() + &" ".repeat(size - 3)}))
        },
        refusal: ["403 policy_denied", "graphql.mutation"],
    },
    Limit {
        what: "the depth of a GraphQL document",
        sizes: [50, 51, 100_000],
        input: |_, depth| {
            post_json("https://api.test/graphql", json!({"query": "{a".repeat(depth) + &"}".repeat(depth)}))
        },
        refusal: ["403 policy_denied", "graphql.mutation"],
    },
    Limit {
        what: "an MCP batch",
        sizes: [100, 101, 10_000],
        input: |_, messages| {
            let batch = list(r#"{"jsonrpc":"2.0","method":"notifications/progress"}"#, messages);
            post_json("https://api.test/mcp", batch).header("mcp-session-id", "1")
        },
        refusal: ["400 bad_request", "100 messages"],
    },
    Limit {
        what: "keys of an object in a model call",
        sizes: [256, 257, 100_000],
        input: |agent, keys| {
            chat(agent, "[]", &String::from_iter((3..keys).map(|key| format!(r#","k{key}":0"#))))
        },
        refusal: ["400 bad_request", "too many keys"],
    },
    Limit {
        what: "a key in a model call",
        sizes: [2048, 2049, MIB],
        input: |agent, size| chat(agent, "[]", &format!(r#","{}":0"#, "k".repeat(size))),
        refusal: ["400 bad_request", "too long a key"],
    },
    Limit {
        what: "a name in a model call",
        sizes: [2048, 2049, MIB],
        input: |agent, size| {
            chat(
                agent,
                &json!([{"role": "user", "cache_control": {"ttl": "t".repeat(size)}}]).to_string(),
                "",
            )
        },
        refusal: ["400 bad_request", "at most 2048 bytes"],
    },
    Limit {
        what: "the depth of a model call's content",
        sizes: [8, 9, 10_000],
        input: |agent, depth| {
            chat(
                agent,
                &format!(r#"{}""{}"#, r#"[{"role":"user","content":"#.repeat(depth), "}]".repeat(depth)),
                "",
            )
        },
        refusal: ["400 bad_request", "nested more than"],
    },
    Limit {
        what: "URLs for a provider",
        sizes: [1024, 1025, 10_000],
        input: |agent, urls| {
            let image = |number| json!({"type": "image_url", "image_url": {"url": format!("https://api.test/{number}")}});
            chat(
                agent,
                &json!([{"role": "user", "content": Vec::from_iter((0..urls).map(image))}]).to_string(),
                "",
            )
        },
        refusal: ["400 bad_request", "1024 tools and URLs"],
    },
    Limit {
        what: "the path at a model API",
        sizes: [4096, 4097, 60_000],
        input: |agent, size| {
            let url = format!("https://api.openai.com/v1/models/{}", "m".repeat(size - "/v1/models/".len()));
            get(&url).bearer(&agent.env["OPENAI_API_KEY"])
        },
        refusal: ["402 unpriced_model", ""],
    },
];

const LARGE: &[Limit<Input>] = &[
    Limit {
        what: "a body that a rule reads",
        sizes: [64 * MIB, 64 * MIB + 1, 700 * MIB],
        input: |_, size| judged(padded("[\"", size, "\"]")),
        refusal: ["413 too_large", "64 MiB"],
    },
    Limit {
        what: "such a body, decompressed",
        sizes: [63 * MIB, 65 * MIB, 10_000 * MIB],
        input: |_, size| {
            let members = [gzip(b"[0]"), gzip(&vec![b' '; MIB]).repeat(size / MIB)];
            judged(full(members.concat())).header("content-encoding", "gzip")
        },
        refusal: ["413 too_large", "64 MiB"],
    },
    Limit {
        what: "blocks in a model call",
        sizes: [400_000, 400_001, 2_000_000],
        input: |agent, blocks| chat(agent, &list(r#"{"role":"user"}"#, blocks), ""),
        refusal: ["400 bad_request", "400000 messages and blocks"],
    },
    Limit {
        what: "the commands of a git push",
        sizes: [4 * MIB - 128, 5 * MIB, 100 * MIB],
        input: |_, size| {
            let command = format!("0080{} {} refs/heads/{}", "a".repeat(40), "b".repeat(40), "c".repeat(31));
            post("https://api.test/site.git/git-receive-pack", command.repeat(size / 128) + "0000")
        },
        refusal: ["400 bad_request", "within 4 MiB"],
    },
];

fn judged(body: Body) -> Call {
    post_json("https://api.test/judged", "").body(body)
}

/// With three members, and then `more`.
fn chat(agent: &Agent, messages: &str, more: &str) -> Call {
    let body = format!(r#"{{"model":"test-model","max_completion_tokens":100,"messages":{messages}{more}}}"#);
    Api::Chat.hello(agent).body(full(body))
}

async fn check(limits: &[Limit<Input>], cap: usize) {
    let origin = Origin::new(Transport::Tls, async |_| ok("{}")).await;
    let gate = Tollgate::with_providers(POLICY, &origin).route("api.test:443", &origin).start().await;

    assert_limits(&gate, limits, cap, |row, size| (limits[row].input)(&gate.agent, size)).await;

    assert_eq!(origin.model_calls().len(), limits.len(), "only those within their limit were sent");
}

#[tokio::test]
async fn each_count_and_depth_passes_up_to_its_limit_and_no_further() {
    check(QUICK, 160).await;
}

#[tokio::test]
#[ignore = "sends a gigabyte"]
async fn so_does_each_size() {
    check(LARGE, 400).await;
}
