//! Counting a call against its run's limits on the number and rate of requests.

use super::price::Priced;
use crate::base::refusal::Refusal;
use crate::run::limits;

/// Proof that the call is within those limits.
pub(super) struct Counted<'a> {
    pub priced: Priced<'a>,
    _proof: (),
}

pub(super) async fn count(mut priced: Priced<'_>) -> Result<Counted<'_>, Refusal> {
    let round = &mut priced.judged.round;
    if round.call.protocol.checks().request_limits && !round.history.is_counted {
        limits::count_request(&round.exchange.state.store, &round.exchange.run).await?;
        round.history.is_counted = true;
    }
    Ok(Counted { priced, _proof: () })
}
