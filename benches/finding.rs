//! What a filtered page of the audit log costs through the admin API, with 100,000 records and with a million.
//!
//! The store is SQLite, or the server that `TOLLGATE_TEST_POSTGRES` names, as under `scripts/with-postgres`.
//! An argument replaces the smaller number of records.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tollgate::audit::{Kind, Record};
use tollgate::base::clock::Timestamp;
use tollgate::base::crypto::new_id;
use tollgate::report;
use tollgate::store::Store;
use tollgate::store::key::StoreKey;
use tollgate::store::postgres::Address;

const SAMPLES: usize = 201;
const PAGE: usize = 100;
/// The start of 2020. Records are a second apart.
const START: i64 = 1_577_836_800_000;
const RARE: i64 = 26;

/// Each with the number of records that it finds.
const QUERIES: &[(&str, &str, usize)] = &[
    ("A common host", "host=even.test", PAGE),
    ("A rare host's refusals", "host=rare.test&verdict=deny", RARE as usize),
    ("An absent host", "host=none.test", 0),
    ("Two common values that are rare together", "host=even.test&verdict=deny", RARE as usize),
    ("Two that never meet", "host=odd.test&verdict=allow", 0),
    ("A long run that ended long ago", "run=run_first", PAGE),
    ("An early hour", "since=2020-01-01T01:00&until=2020-01-01T02:00", PAGE),
    ("A host in that hour", "host=odd.test&since=2020-01-01T01:00&until=2020-01-01T02:00", PAGE),
    ("A time with no records", "until=2019-01-01", 0),
];

#[tokio::main]
async fn main() -> Result<()> {
    let small = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(100_000);
    let gateways = [Gateway::with(small).await?, Gateway::with(10 * small).await?];
    println!("| Filter | {small} records | {} | Ratio |\n|---|---|---|---|", 10 * small);
    for (name, query, expected) in QUERIES {
        let mut samples = [Vec::new(), Vec::new()];
        // In turns, so that a change in the machine's speed touches both alike.
        for _ in 0..SAMPLES {
            for (gateway, samples) in gateways.iter().zip(&mut samples) {
                let (took, found) = gateway.page(query)?;
                ensure!(found == *expected, "{query} found {found}");
                samples.push(took);
            }
        }
        let [few, many] = samples.map(|mut samples| *samples.select_nth_unstable(SAMPLES / 2).1);
        println!("| {name} | {few:.2?} | {many:.2?} | {:.2} |", many.div_duration_f64(few));
    }
    Ok(())
}

fn record(n: i64, count: i64) -> (Record, String) {
    let spacing = count / RARE / 2 * 2;
    let (host, is_denied) = match n % spacing {
        _ if n % 2 == 1 => ("odd", true),
        0 if n < RARE * spacing => ("rare", true),
        2 if n < RARE * spacing => ("even", true),
        _ => ("even", false),
    };
    let record = Record {
        at: Timestamp::from_millis(START + 1000 * n),
        action: Some(format!("GET https://{host}.test/items/{n}")),
        verdict: Some(if is_denied { "deny" } else { "allow" }.into()),
        reason: is_denied.then(|| "policy_denied".into()),
        request: Some(new_id("req")),
        duration_ms: Some(12),
        ..Record::new(Kind::Request)
    };
    // Later, twenty runs at a time.
    (record, if n < count / 3 { "run_first".into() } else { format!("run_{}_{}", n / 10_000, n % 20) })
}

struct Gateway {
    process: Child,
    address: String,
    token: String,
    _directory: TempDir,
}

impl Gateway {
    async fn with(count: i64) -> Result<Self> {
        let directory = TempDir::new()?;
        let (state, key) = (directory.path().join("state"), directory.path().join("store.key"));
        let mut config =
            format!("proxy.listen = '127.0.0.1:0'\nadmin.listen = '127.0.0.1:0'\nstore.key.file = {key:?}\n");
        let store = match new_schema().await? {
            Some(url) => {
                config += &format!("store.url = '{url}'");
                Store::connect(Address::parse(&url)?, StoreKey::read_or_make(&key)?).await?
            }
            None => Store::open(&state, Some(StoreKey::read_or_make(&key)?))?,
        };
        fill(&store, count).await?;
        std::fs::write(directory.path().join("config.toml"), config)?;

        let command = |name: &str| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_tollgate"));
            command.arg(name).env_clear().env("HOME", directory.path()).env("TOLLGATE_STATE_DIR", &state);
            command.env("TOLLGATE_CONFIG", directory.path().join("config.toml"));
            command
        };
        let token = String::from_utf8(command("token").output()?.stdout)?.trim().to_owned();
        let mut process = command("serve").stderr(Stdio::piped()).spawn()?;
        let mut lines =
            BufReader::new(process.stderr.as_mut().context("no output")?).lines().map_while(Result::ok);
        let address =
            lines.find_map(|line| Some(line.split_once("admin listening on http://")?.1.to_owned()));
        let address = address.context("it did not start")?.trim().to_owned();
        Ok(Self { process, address, token, _directory: directory })
    }

    /// How long it took, and how many records it has.
    fn page(&self, query: &str) -> Result<(Duration, usize)> {
        let request = format!(
            "GET /v1/audit?{query}&newest_first=true&limit={PAGE} HTTP/1.1\r\n\
             host: localhost\r\nauthorization: Bearer {}\r\n\r\n",
            self.token
        );
        // A new one, since the listener closes one that is idle while the other store is filled.
        let mut connection = BufReader::new(TcpStream::connect(&self.address)?);
        let (began, mut head) = (Instant::now(), String::new());
        connection.get_mut().write_all(request.as_bytes())?;
        while connection.read_line(&mut head)? > 2 {}
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.with_context(|| format!("no length in {head:?}"))?.parse()?];
        connection.read_exact(&mut body)?;
        Ok((began.elapsed(), serde_json::from_slice::<Vec<serde_json::Value>>(&body)?.len()))
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

async fn fill(store: &Store, count: i64) -> Result<()> {
    for n in 0..count {
        let (record, run) = record(n, count);
        store.log(record.entry(Arc::new([run])));
        if n % 5000 == 4999 || n == count - 1 {
            store.flush().await?;
        }
    }
    let began = Instant::now();
    report::catch_up(store).await?;
    println!("Following {count} records took {:.1?} for each.\n", began.elapsed() / u32::try_from(count)?);
    Ok(store.close().await?)
}

async fn new_schema() -> Result<Option<String>> {
    let Ok(server) = std::env::var("TOLLGATE_TEST_POSTGRES") else { return Ok(None) };
    let (client, connection) = tokio_postgres::connect(&server, tokio_postgres::NoTls).await?;
    tokio::spawn(connection);
    let (schema, joint) = (new_id("bench"), if server.contains('?') { '&' } else { '?' });
    client.batch_execute(&format!("CREATE SCHEMA {schema}")).await?;
    Ok(Some(format!("{server}{joint}options=-csearch_path%3D{schema}")))
}
