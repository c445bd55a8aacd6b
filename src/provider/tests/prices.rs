//! Where a model's price comes from: its name, its relatives, the user's config.

use super::*;

const ROUTER: &str = "https://llm.test/v1/chat/completions";

fn quote_with(price: &str, url: &str, model: &str) -> Result<Quote, Unpriced> {
    let overrides = Vec::from_iter((!price.is_empty()).then(|| toml::from_str(price).unwrap()));
    let body = small(model, json!({})).to_string();
    let route = if url == ROUTER { super::routers::recognised(url, &body).unwrap() } else { route(url) };
    let call = ModelCall::parse(&route, &HeaderMap::new(), body.into()).unwrap();
    Prices::new(overrides, None).unwrap().quote_at(&call, priced_on())
}

fn cost(quote: &Quote, tokens: Tokens) -> Money {
    quote.cost(&Usage { tokens, ..Usage::default() })
}

/// Per million tokens, in a short call.
fn rates(quote: &Quote) -> [f64; 2] {
    [Tokens { input: 1000, ..Tokens::default() }, Tokens { output: 1000, ..Tokens::default() }]
        .map(|tokens| cost(quote, tokens).nanos() as f64 / 1e6)
}

#[test]
fn the_pinned_agents_models_have_a_listed_price_and_a_limit() {
    // When a version changes, look up its models anew.
    let pinned = "@anthropic-ai/claude-code@2.1.358\n@openai/codex@0.177.3\n";
    assert_eq!(include_str!("../../../tests/tools/coding-agents.npm"), pinned);
    let claude = ["claude-opus-5-6", "claude-sonnet-5-6", "claude-haiku-5-5"].map(|model| (MESSAGES, model));
    let codex = ["gpt-6.3-astra", "gpt-6.2-sol"].map(|model| (RESPONSES, model));
    for (url, model) in claude.into_iter().chain(codex) {
        let quote = quote_with("", url, model).unwrap();
        assert_eq!((quote.provisional_price(), quote.output_tokens()), (None, 128_000), "{model}");
    }
}

#[test]
fn an_unlisted_model_has_the_highest_rates_of_its_recent_relatives() {
    let azure = "https://r.openai.azure.com/openai/v1/chat/completions";
    let bedrock = "https://bedrock-mantle.us-east-1.api.aws/v1/chat/completions";
    for (url, model, expected, limit) in [
        (MESSAGES, "claude-opus-6", [5.0, 25.0], 128_000),
        (MESSAGES, "claude-sonnet-6-1", [2.0, 10.0], 128_000),
        (MESSAGES, "claude-ballad-1", [10.0, 50.0], 128_000),
        (CHAT, "gpt-7-astra", [10.0, 50.0], 128_000),
        (CHAT, "gpt-7-luna", [0.1, 0.5], 128_000),
        (CHAT, "gpt-7", [20.0, 100.0], 128_000),
        (CHAT, "something-else", [20.0, 100.0], 128_000),
        (azure, "gpt-7-luna", [0.1, 0.5], 128_000),
        (bedrock, "openai.gpt-7-astra", [11.0, 55.0], 128_000),
    ] {
        let quote = quote_with("", url, model).unwrap();
        assert_eq!((rates(&quote), quote.output_tokens()), (expected, limit), "{model}");
        assert!(quote.provisional_price().is_some() && quote.unbounded().is_none(), "{model}");
    }
}

#[test]
fn nothing_is_assumed_where_any_makers_model_may_be_served() {
    for (url, model) in [
        ("https://r.openai.azure.com/openai/v1/chat/completions", "prod"),
        ("https://openrouter.ai/api/v1/chat/completions", "someone/new"),
        ("https://api.groq.com/openai/v1/chat/completions", "gpt-7"),
        (ROUTER, "gpt-7"),
        (ROUTER, "mistral:7b"),
        (ROUTER, "gpt-oss:20b"),
    ] {
        assert!(quote_with("", url, model).is_err(), "{url} {model}");
    }
}

#[test]
fn a_reply_that_names_a_listed_model_is_charged_its_price() {
    let quote = quote_with("", CHAT, "gpt-7").unwrap();
    let tokens = Tokens { output: 1_000_000, ..Tokens::default() };
    let served = |model: &str| quote.cost(&Usage { model: Some(model.into()), tokens, ..Usage::default() });
    assert_eq!([served("gpt-4o"), served("gpt-7-luna")], [10.0, 100.0].map(Money::from_usd));
}

#[test]
fn names_with_a_prefix_or_suffix_find_their_listed_price() {
    for (url, model, expected, limit) in [
        (CHAT, "ft:gpt-4.1-2025-04-14:acme:support:AbC123", [3.0, 12.0], 32_768),
        (CHAT, "ft:gpt-4o-mini-2024-07-18:acme::AbC123", [0.3, 1.2], 16_384),
        (CHAT, "gpt-6-cyber-2026-12-01", [20.0, 100.0], 128_000),
        (MESSAGES, "claude-opus-5-6[1m]", [4.0, 20.0], 128_000),
        (ROUTER, "anthropic/claude-sonnet-4.6", [3.0, 15.0], 128_000),
        (ROUTER, "openai/gpt-4o", [2.5, 10.0], 16_384),
    ] {
        let quote = quote_with("", url, model).unwrap();
        assert_eq!((rates(&quote), quote.output_tokens()), (expected, limit), "{model}");
        assert_eq!(quote.provisional_price(), None, "{model}");
    }
}

#[test]
fn an_entry_keeps_the_cache_ratios_and_bands_that_it_leaves_out() {
    for model in ["gpt-6.3-astra", "gpt-7-astra"] {
        let price = format!("model = '{model}'\ninput_per_mtok = 2\noutput_per_mtok = 4");
        let quote = quote_with(&price, CHAT, model).unwrap();
        assert_eq!((rates(&quote), quote.provisional_price()), ([2.0, 4.0], None));
        let written = Tokens { cache_write: 100_000, ..Tokens::default() };
        assert_eq!(cost(&quote, written), Money::from_usd(0.25), "{model}");
        let long = Tokens { input: 1_000_000, output: 1_000_000, ..Tokens::default() };
        assert_eq!(cost(&quote, long), Money::from_usd(4.0 + 6.0), "{model}");
    }
}

#[test]
fn an_entry_may_set_only_a_limit() {
    let limit_for =
        |url, model| quote_with(&format!("model = '{model}'\nmax_output_tokens = 77"), url, model);
    let listed = limit_for(CHAT, "gpt-4o").unwrap();
    assert_eq!((rates(&listed), listed.output_tokens()), ([2.5, 10.0], 77));
    assert!(limit_for(CHAT, "gpt-7").unwrap().provisional_price().is_some());
    assert!(limit_for(ROUTER, "ours").is_err());
    assert!(Prices::new(vec![toml::from_str("model = 'm'").unwrap()], None).is_err());
}

#[test]
fn a_refusal_suggests_no_numbers_and_quotes_the_name_safely() {
    let message = quote_with("", ROUTER, "new\"\n[[rule]]").unwrap_err().to_string();
    assert!(message.contains(r#"model = "new\"\U0000000A[[rule]]""#), "{message}");
    assert!(!quote_with("", ROUTER, "new").unwrap_err().to_string().contains(|c: char| c.is_ascii_digit()));
}
