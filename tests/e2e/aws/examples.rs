//! AWS's published signatures. They are for fixed times, so these tests call the signer itself.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value;
use tollgate::credential::sigv4::{self, Keys};

/// Signs `request` again, and expects the Authorization header that it has.
fn check(request: &str, (id, secret, token): (&str, &str, Option<&str>), time: &str) {
    let (head, body) = request.split_once("\n\n").unwrap_or((request, ""));
    let (line, headers) = head.split_once('\n').unwrap();
    let (method, path) = line.trim_end_matches(" HTTP/1.1").split_once(' ').unwrap();
    let headers = headers.lines().map(|line| line.split_once(':').unwrap());
    let builder = http::Request::builder().method(method).uri(path);
    let (mut head, ()) =
        headers.fold(builder, |all, (name, value)| all.header(name, value)).body(()).unwrap().into_parts();
    let [host, published] =
        ["host", "authorization"].map(|name| head.headers[name].to_str().unwrap().to_owned());
    let key = |text: &str| Arc::new(text.into());
    let keys = Keys { id: key(id), secret: key(secret), token: token.map(key) };
    head.headers.remove("authorization");

    let signing = sigv4::in_header(&published).unwrap().1.unwrap();
    signing
        .sign(&mut head, &host, Some(body.as_bytes()), &keys, humantime::parse_rfc3339(time).unwrap())
        .unwrap();

    assert_eq!(head.headers["authorization"], published, "{request}");
}

/// From "Signature Calculations for the Authorization Header" in the S3 API reference.
#[test]
fn the_examples_for_s3_hold() {
    let keys = ("AKIAIOSFODNN7EXAMPLE", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY", None);
    let dated = "date:Fri, 24 May 2013 00:00:00 GMT\nx-amz-storage-class:REDUCED_REDUNDANCY\n";
    for (line, headers, signed, body, signature) in [
        (
            "GET /test.txt",
            "range:bytes=0-9\n",
            "host;range;x-amz-content-sha256;x-amz-date",
            "",
            "f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41",
        ),
        (
            "PUT /test%24file.text",
            dated,
            "date;host;x-amz-content-sha256;x-amz-date;x-amz-storage-class",
            "Welcome to Amazon S3.",
            "98ad721746da40c64f1a55b78f14c238d841ea1380cd77a1b5971af0ece108bd",
        ),
        (
            "GET /?lifecycle",
            "",
            "host;x-amz-content-sha256;x-amz-date",
            "",
            "fea454ca298b7da1c68078a5d1bdbfbbe0d65c699e0f91ac7a200a0136783543",
        ),
        (
            "GET /?max-keys=2&prefix=J",
            "",
            "host;x-amz-content-sha256;x-amz-date",
            "",
            "34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7",
        ),
    ] {
        let credential = format!("{}/20130524/us-east-1/s3/aws4_request", keys.0);
        let authorization = format!(
            "AWS4-HMAC-SHA256 Credential={credential}, SignedHeaders={signed}, Signature={signature}"
        );
        let request = format!(
            "{line}\nhost:examplebucket.s3.amazonaws.com\n{headers}authorization:{authorization}\n\n{body}"
        );
        check(&request, keys, "2013-05-24T00:00:00Z");
    }
}

#[test]
#[ignore = "needs the source of the aws-sigv4 crate, which holds the suite, in Cargo's registry"]
fn the_signing_test_suite_holds() {
    // No HTTP request has a space in its path or a folded header. Only S3 signs a path as it is, and that is above.
    // No service that Tollgate knows of leaves its token unsigned.
    const LEFT_OUT: [&str; 4] = ["get-space", "multiline", "unnormalized", "sts-header-after"];
    let cargo = std::env::var_os("CARGO_HOME")
        .map_or_else(|| std::env::home_dir().unwrap().join(".cargo"), PathBuf::from);
    let below =
        |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path());
    let crates = below(cargo.join("registry/src")).flat_map(below);
    let suite = crates
        .map(|source| source.join("aws-signing-test-suite/v4"))
        .filter(|suite| suite.exists())
        .max()
        .unwrap();
    let mut checked = 0;
    for case in below(suite) {
        let name = case.file_name().unwrap().to_str().unwrap();
        // The crate's own additions have no context.
        let Ok(context) = fs::read(case.join("context.json")) else { continue };
        if LEFT_OUT.iter().any(|part| name.contains(part)) {
            continue;
        }
        let context: Value = serde_json::from_slice(&context).unwrap();
        let field = |name: &str| context["credentials"][name].as_str();
        let keys = (field("access_key_id").unwrap(), field("secret_access_key").unwrap(), field("token"));
        check(
            &fs::read_to_string(case.join("header-signed-request.txt")).unwrap(),
            keys,
            context["timestamp"].as_str().unwrap(),
        );
        checked += 1;
    }
    assert!(checked >= 28, "{checked}");
}
