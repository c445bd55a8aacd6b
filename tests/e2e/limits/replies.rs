//! What a server sends, where Tollgate must read it.

use http::Response;

use super::*;

/// The request, and the reply to it.
type Input = (fn(&Agent) -> Call, fn(usize) -> Response<Body>);

const QUICK: &[Limit<Input>] = &[
    Limit {
        what: "tool calls in a model's reply",
        sizes: [1024, 1025, 5000],
        input: (model_call, |calls| {
            let calls = list(r#"{"type":"function","function":{"name":"ls","arguments":"{}"}}"#, calls);
            json(full(format!(r#"{{"choices":[{{"message":{{"tool_calls":{calls}}}}}]}}"#)))
        }),
        refusal: ["502 upstream_failed", "1024 tool calls"],
    },
    Limit {
        what: "an MCP server's batch",
        sizes: [10_000, 10_001, 4_000_000],
        input: (mcp_call, |messages| json(full(list("0", messages)))),
        refusal: ["upstream_failed", "more than 10000"],
    },
    Limit {
        what: "keys of an MCP server's message",
        sizes: [250_000, 250_001, 1_000_000],
        input: (mcp_call, |keys| json(full(format!(r#"{{{}"":0}}"#, r#""":0,"#.repeat(keys - 1))))),
        refusal: ["upstream_failed", "too many keys"],
    },
    Limit {
        what: "layers of compression",
        sizes: [2, 3, 100],
        input: (mcp_call, |layers| {
            let (body, encoding) = layered(layers);
            respond(200, &[("content-type", "application/json"), ("content-encoding", &encoding)], body)
        }),
        refusal: ["upstream_failed", "more than 2 times"],
    },
    Limit {
        what: "the bits of a zstd window",
        sizes: [23, 24, 31],
        input: (mcp_call, |power| {
            let headers = [("content-type", "application/json"), ("content-encoding", "zstd")];
            respond(200, &headers, full(zstd_with_window(power)))
        }),
        refusal: ["upstream_failed", "too much memory"],
    },
];

const LARGE: &[Limit<Input>] = &[
    Limit {
        what: "values in a model's reply",
        sizes: [1_000_000, 1_000_001, 15_000_000],
        input: (model_call, |values| json(full(format!(r#"{{"logprobs":{}}}"#, list("0", values - 2))))),
        refusal: ["502 upstream_failed", "1000000 JSON values"],
    },
    Limit {
        what: "values in a tool list",
        sizes: [1_000_000, 1_000_001, 15_000_000],
        input: (mcp_call, |values| {
            json(full(format!(r#"{{"result":{{"tools":{}}}}}"#, list("0", values - 3))))
        }),
        refusal: ["upstream_failed", "1000000 JSON values"],
    },
    Limit {
        what: "a model's reply",
        sizes: [64 * MIB, 64 * MIB + 1, 700 * MIB],
        input: (model_call, |size| json(padded(r#"{"image":""#, size, r#""}"#))),
        refusal: ["502 upstream_failed", "64 MiB"],
    },
    Limit {
        what: "an MCP server's reply",
        sizes: [64 * MIB, 64 * MIB + 1, 700 * MIB],
        input: (mcp_call, |size| json(padded(r#"{"result":""#, size, r#""}"#))),
        refusal: ["upstream_failed", "64 MiB"],
    },
    Limit {
        what: "an event in an MCP stream",
        sizes: [64 * MIB, 65 * MIB, 700 * MIB],
        input: (mcp_call, |size| {
            respond(200, &[("content-type", "text/event-stream")], padded("data: ", size, "\n\n"))
        }),
        refusal: [BROKEN_OFF, ""],
    },
    Limit {
        what: "a pinned document",
        sizes: [64 * MIB, 64 * MIB + 1, 700 * MIB],
        input: (|_| get("https://api.test/pinned"), |size| respond(200, &[], padded("<", size, ">"))),
        refusal: ["502 upstream_failed", "64 MiB"],
    },
];

fn model_call(agent: &Agent) -> Call {
    Api::Chat.hello(agent)
}

fn mcp_call(_: &Agent) -> Call {
    post_json("https://api.test/mcp", r#"{"jsonrpc":"2.0","id":1,"method":"tools/list"}"#)
}

fn json(body: Body) -> Response<Body> {
    respond(200, &[("content-type", "application/json")], body)
}

async fn check(limits: &'static [Limit<Input>], cap: usize) {
    let origin = Origin::new(Transport::Tls, move |seen: Seen| {
        let [row, size] =
            ["x-row", "x-size"].map(|name| seen.header(name).unwrap().parse::<usize>().unwrap());
        std::future::ready((limits[row].input.1)(size))
    })
    .await;
    let gate = Tollgate::with_providers(POLICY, &origin).route("api.test:443", &origin).start().await;

    assert_limits(&gate, limits, cap, |row, size| {
        (limits[row].input.0)(&gate.agent)
            .header("x-row", &row.to_string())
            .header("x-size", &size.to_string())
    })
    .await;
}

#[tokio::test]
async fn each_count_passes_up_to_its_limit_and_no_further() {
    check(QUICK, 160).await;
}

#[tokio::test]
#[ignore = "sends a gigabyte"]
async fn so_does_each_size() {
    check(LARGE, 600).await;
}
