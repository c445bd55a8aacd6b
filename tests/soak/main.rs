//! Mixed traffic and faults for minutes on end, with the gateway's memory and descriptors watched. Started by
//! `scripts/soak`; `cargo test` leaves it out.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[allow(dead_code)]
#[path = "../e2e/faults/books.rs"]
mod books;
#[path = "../e2e/faults/cable.rs"]
mod cable;
#[allow(dead_code)]
#[path = "../e2e/faults/provider.rs"]
mod provider;
mod samples;
#[allow(dead_code, unused_imports)]
#[path = "../e2e/support/mod.rs"]
mod support;
mod traffic;

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use self::books::Books;
use self::samples::Samples;
use self::traffic::Traffic;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let minutes = std::env::args().nth(1).and_then(|minutes| minutes.parse().ok());
    let minutes: u64 =
        minutes.filter(|minutes| (1..=240).contains(minutes)).expect("MINUTES must be 1 to 240");
    let traffic = Traffic::start(Duration::from_secs(60 * minutes)).await;

    let ((), samples) = tokio::join!(traffic.flow(), Samples::take(&traffic, minutes));

    let books = Books::balanced(&traffic.gate).await;
    let (requests, exact, estimated) = (traffic.requests.get(), traffic.exact.get(), traffic.estimated.get());
    assert_eq!((books.exact, books.estimated), (exact, estimated), "calls charged their usage, and in full");
    assert_eq!(traffic.provider.billed.load(SeqCst), exact + estimated, "calls that the provider got");
    assert_eq!(traffic.gate.audited_requests(requests).await.len(), requests, "requests in the log");
    println!(
        "{requests} requests, each with one record; {exact} calls charged their usage and {estimated} in full; \
         the ledger adds up, and the chain of {} records verifies",
        books.records.len()
    );
    samples.assert_flat();
}
