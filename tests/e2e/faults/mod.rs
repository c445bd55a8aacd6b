//! Whatever breaks, the agent is told, other runs go on, and no money or committed record is lost.
//!
//! `replicas::failures` has the faults of PostgreSQL, and `shares` a run that takes all the connections it can.

mod books;
mod cable;
#[cfg(target_os = "linux")]
mod clock;
#[cfg(target_os = "linux")]
mod descriptors;
#[cfg(target_os = "linux")]
mod disk;
mod dns;
mod load;
#[cfg(target_os = "linux")]
mod namespace;
mod network;
mod provider;
mod writes;

use hyper::body::Incoming;

use self::books::Books;
use self::provider::{FIRST, Provider, scripted_call};
use crate::support::*;

/// A gateway in front of a [`Provider`], with a run that meets the fault and another that should not.
struct Scene {
    gate: Gateway,
    provider: Provider,
    other: Agent,
}

impl Scene {
    async fn new(config: &str) -> Self {
        let provider = Provider::start().await;
        Self::start(provider.behind_tollgate(config), provider).await
    }

    async fn start(tollgate: Tollgate, provider: Provider) -> Self {
        let gate = tollgate.start().await;
        let (_, other) = gate.create_run(&gate.server, &[]).await;
        Self { gate, provider, other }
    }

    /// A metered stream that has begun, and goes on as `script` says.
    async fn stream(&self, agent: &Agent, http: Http, script: &str) -> Incoming {
        let mut body = agent.stream(http, scripted_call(agent, script)).await.into_body();
        expect_data(&mut body, FIRST).await;
        body
    }

    /// Costs that run [`CALL_USD`].
    async fn assert_the_other_run_works(&self) {
        self.other.send(Api::Chat.hello(&self.other)).await.assert_ok();
    }

    /// Asserts how many calls were charged their usage, and how many their whole reservation.
    async fn assert_charged(&self, exact: usize, estimated: usize) -> Books {
        let books = Books::balanced(&self.gate).await;
        assert_eq!((books.exact, books.estimated), (exact, estimated));
        books
    }
}
