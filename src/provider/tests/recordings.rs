//! Replays real exchanges. Run with `--ignored --nocapture` to see the figures.

use std::collections::BTreeMap;

use super::*;

#[derive(serde::Deserialize)]
struct Exchange {
    id: String,
    url: String,
    request: Value,
    content_type: String,
    reply: String,
    usd: f64,
    usd_is: String,
}

#[test]
#[ignore = "needs ../shared/recordings"]
fn recordings_are_priced_and_within_their_bounds() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../shared/recordings/exchanges.jsonl");
    let prices = Prices::new(Vec::new(), None).unwrap();
    let (mut rows, mut exact, mut close) = (0, 0, 0);
    let mut unbounded = BTreeMap::<String, u32>::new();
    let (history, mut continued) = (History::default(), 0);
    let mut faults = Vec::new();

    for line in std::fs::read_to_string(path).unwrap().lines() {
        let Exchange { id, url, request, content_type, reply, usd, usd_is } =
            serde_json::from_str(line).unwrap();
        rows += 1;
        let mut call = parse(&url, &request.to_string()).unwrap_or_else(|why| panic!("{id}: {why}"));
        history.recall(&url, "/", &mut call);
        continued += u32::from(call.demand.covered.tokens > 0);
        let outcome = read(&call, &content_type, reply.as_bytes(), 97).1;
        let (Ok(quote), Some(usage)) = (prices.quote_at(&call, priced_on()), outcome.usage.clone()) else {
            faults.push(format!("{id}: no price for {}, or no usage", call.model()));
            continue;
        };
        history.remember(&quote, &outcome);
        let cost = quote.cost(&usage);
        if usd_is == "exact" {
            exact += 1;
            if (cost.usd() - usd).abs() <= usd * 0.01 {
                close += 1;
            } else {
                println!("differs: {id}: {cost} against ${usd}: {}", serde_json::to_string(&usage).unwrap());
            }
        } else if cost.usd() < usd * 0.99 {
            faults.push(format!("{id}: {cost} is under ${usd}"));
        }
        if let Some(why) = quote.unbounded() {
            *unbounded.entry(why.to_owned()).or_default() += 1;
            continue;
        }
        let quote = call.tokenize().map_or(quote.clone(), |tokens| quote.with_input_tokens(tokens));
        // The bound must hold even had the limit been just what the reply needed.
        let least_bound = quote.worst_case(quote.output_tokens().min(usage.tokens.output));
        if cost > least_bound || usage.tokens.prompt() > quote.input_tokens() {
            faults.push(format!("{id}: {cost} is over {least_bound}, or {usage:?} over {quote:?}"));
        }
    }

    println!(
        "{rows} rows, {continued} bounded by an earlier one; {close} of {exact} exact ones within 1%; unbounded: {unbounded:#?}"
    );
    assert!(faults.is_empty(), "{faults:#?}");
    assert!(close * 100 >= exact * 97);
    assert!(unbounded.values().sum::<u32>() * 100 <= rows * 15);
}
