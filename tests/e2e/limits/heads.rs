//! The heads of requests and replies, and the names of hosts.

use super::*;

/// `start` has one header. The whole has `headers` of them and `size` bytes.
fn head(start: &str, headers: usize, size: usize) -> String {
    let start = format!("{start}\r\n{}x-padding: ", "x: y\r\n".repeat(headers - 2));
    format!("{start}{}\r\n\r\n", "x".repeat(size - start.len() - 4))
}

#[tokio::test]
async fn a_request_may_have_64_kib_and_200_headers() {
    let origin = Origin::raw(Transport::TlsHttp1Only, async |mut wire| {
        wire.head().await;
        wire.send("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n").await;
    });
    let gate = Gateway::to(&origin.await).await;
    let send = async |headers, size| {
        let mut wire = gate.agent.secure_tunnel("api.test:443", &[]).await;
        wire.exchange(head("GET / HTTP/1.1\r\nHost: api.test", headers, size)).await
    };

    send(200, 64 << 10).await.assert_ok();
    for (headers, size) in [(201, 64 << 10), (200, (64 << 10) + 1), (2, MIB), (100_000, MIB)] {
        assert_contains(
            send(headers, size).await.assert_refused(431, "too_large").message(),
            "64 KiB and 200",
        );
    }
    for (size, status) in [(63 << 10, 200), (64 << 10, 431)] {
        let call = get("https://api.test/").header("x-padding", &"x".repeat(size));
        assert_eq!(gate.agent.send_over(Http::Two, call).await.status, status);
    }
    assert_peak_under(&gate, 100, "large heads");
}

#[tokio::test]
async fn a_reply_may_have_256_kib_and_200_headers() {
    use tokio::io::AsyncWriteExt;
    let origin = Origin::raw(Transport::TlsHttp1Only, async |mut wire| {
        let numbers: Vec<usize> = wire.head().await.split('/').filter_map(|part| part.parse().ok()).collect();
        let reply = head("HTTP/1.1 204 No Content\r\nConnection: close", numbers[0], numbers[1]);
        wire.0.write_all(reply.as_bytes()).await.ok();
        wire.0.shutdown().await.ok();
    });
    let gate = Gateway::to(&origin.await).await;
    let fetch = async |headers: usize, size: usize| {
        let mut wire = gate.agent.secure_tunnel("api.test:443", &[]).await;
        wire.send(format!("GET /{headers}/{size}/ HTTP/1.1\r\nHost: api.test\r\n\r\n")).await;
        wire.reply_head().await
    };

    assert_eq!(fetch(200, 256 << 10).await.status, 204);
    // hyper looks at the size only between reads, and its buffer may have grown to twice the limit by then.
    for (headers, size) in [(201, 256 << 10), (2, (512 << 10) + 1), (2, 100 * MIB)] {
        fetch(headers, size).await.assert_refused(502, "upstream_failed");
    }
    assert_peak_under(&gate, 100, "large heads");
}

#[tokio::test]
async fn a_host_may_have_253_characters_and_63_in_a_label() {
    let gate = Tollgate::new("").start().await;
    let name =
        |label, size| format!("{0}.{0}.{0}.{1}.test", "a".repeat(label), "b".repeat(size - 3 * label - 8));

    for (host, reason) in
        [(name(63, 253), "policy_denied"), (name(63, 254), "bad_request"), (name(64, 253), "bad_request")]
    {
        assert_eq!(
            gate.agent.send_raw("GET", &format!("http://{host}/"), &host).await.reason(),
            Some(reason)
        );
    }
}
