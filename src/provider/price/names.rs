//! From the name in a request to the name in a price list. Names are in lower case.

use std::sync::LazyLock;

use regex::Regex;

/// The name under which a fine-tune is listed, such as `ft:gpt-4.1-2025-04-14`.
pub fn of_fine_tune(model: &str) -> Option<String> {
    // OpenAI's are `ft:BASE:ORG:NAME:ID`, and Azure's are `BASE.ft-ID`.
    let base = match model.strip_prefix("ft:") {
        Some(rest) => rest.split_once(':')?.0,
        None => model.split_once(".ft-")?.0,
    };
    Some(format!("ft:{base}"))
}

/// Without a snapshot's date, `-latest`, or a window such as `[1m]`. None if it has no such suffix.
pub fn without_suffix(model: &str) -> Option<&str> {
    static SUFFIX: LazyLock<Option<Regex>> = LazyLock::new(|| {
        Regex::new(r"(?-u)(?:[-@]20\d\d-?\d\d-?\d\d|[-@]latest|-00\d)?(?:\[\d+[km]\])?$").ok()
    });
    let suffix = SUFFIX.as_ref()?.find(model).filter(|suffix| !suffix.is_empty())?;
    model.get(..suffix.start())
}

/// Routers put the provider first, as in `anthropic/claude-opus-5`. Gives its id in the price lists, and the rest.
pub fn split_provider(model: &str) -> Option<(&'static str, &str)> {
    let (prefix, rest) = model.split_once('/')?;
    let provider = match prefix {
        "openai" => "openai",
        "anthropic" => "anthropic",
        "google" | "gemini" | "models" | "vertex_ai" => "google",
        "azure" | "azure_ai" => "azure",
        "bedrock" => "aws",
        "xai" | "x-ai" => "x-ai",
        "mistral" | "mistralai" => "mistral",
        "deepseek" => "deepseek",
        "groq" => "groq",
        _ => return None,
    };
    Some((provider, rest))
}

/// The provider whose list has a model of this name, where the name alone shows it.
pub fn maker(model: &str) -> Option<&'static str> {
    let lines =
        [("gpt-", "openai"), ("text-embedding-3", "openai"), ("claude-", "anthropic"), ("gemini-", "google")];
    let on_bedrock = ["anthropic.", "amazon.", "openai."].iter().any(|maker| model.contains(maker));
    let by_line = lines.iter().find(|(line, _)| model.starts_with(line)).map(|(_, maker)| *maker);
    by_line.or(on_bedrock.then_some("aws"))
}

/// Whether it ends in a tag such as `:8b` or `:latest`, as the names of open weights on a local server do.
pub fn has_local_tag(model: &str) -> bool {
    model.split_once(':').is_some_and(|(_, tag)| {
        let size = tag.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.' || c == 'x');
        tag == "latest" || (size.len() < tag.len() && size.starts_with(['b', 'm']))
    })
}

/// Nobody runs these on their own machine, so an internal address that serves one is a router, and is billed.
pub fn is_hosted_model(name: &str) -> bool {
    let name = name.to_ascii_lowercase().replace("gpt-oss", "");
    ["gpt-", "claude", "gemini", "grok", "openrouter/"].iter().any(|family| name.contains(family))
}

/// Whether it is a bare name under which local servers offer open weights that a price list also has. Their makers'
/// own APIs use longer names, such as `deepseek-reasoner` and `mistral-small-latest`.
pub fn is_open_weights(name: &str) -> bool {
    #[rustfmt::skip]
    const FAMILIES: &[&str] = &[
        "deepseek-r", "deepseek-v", "deepseek-coder", "deepseek-coder-v", "deepseek-llm", "gpt-oss", "mistral",
        "mistral-nemo", "mistral-small", "mixtral", "codestral", "devstral", "devstral-small", "magistral",
        "ministral", "command-r", "gemma", "llama", "qwen", "qwen3-coder", "qwen2.5-coder", "qwq", "phi",
    ];
    let name = name.to_ascii_lowercase();
    // A version or a size may follow, as in `llama3.2` and `gpt-oss-20b`. A date, as in `codestral-2508`, is an API's.
    let is_dated = name.rsplit('-').next().is_some_and(|last| last.len() == 4 && last.parse::<u16>().is_ok());
    !is_dated && FAMILIES.contains(&name.trim_end_matches(|c: char| c.is_ascii_digit() || ".-b".contains(c)))
}
