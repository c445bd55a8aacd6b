#!/usr/bin/env python3
"""Regenerate the bundled price data. Install the releases that it should come from first:

pip install genai-prices==0.4.1
pip download litellm==1.115.1 --no-deps
python scripts/model_limits.py litellm-*.whl
"""

import argparse
import dataclasses
import datetime
import json
import re
import zipfile
from decimal import Decimal
from pathlib import Path
from typing import Any

from genai_prices.data import providers
from genai_prices.types import ModelPrice, Provider

Entry = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent
LIMITS_FILE = ROOT / "config/model-limits.jsonl"
PRICES_FILE = ROOT / "src/provider/price/genai-prices.json"
DATE_FILE = ROOT / "src/provider/price/date.txt"

PRICE_LIST = "litellm/model_prices_and_context_window_backup.json"
# LiteLLM's modes and ours. A row with none is for text.
MODES = {
    "chat": None,
    "responses": None,
    "embedding": "embedding",
    "image_generation": "image",
    "audio_speech": "speech",
    "audio_transcription": "transcription",
    "realtime": "realtime",
}
# Those that serve images and audio in OpenAI's format.
MEDIA_PROVIDERS = {"openai", "azure", "groq", "mistral"}
# LiteLLM's provider names and ours. Where two share one of ours, the earlier one's entry is kept.
PROVIDERS = {
    "openai": "openai",
    "azure": "azure",
    "azure_ai": "azure",
    "anthropic": "anthropic",
    "gemini": "google",
    "vertex_ai-language-models": "google",
    "vertex_ai-anthropic_models": "google",
    "vertex_ai-embedding-models": "google",
    "bedrock_converse": "aws",
    "bedrock": "aws",
    "bedrock_mantle": "aws",
    "groq": "groq",
    "mistral": "mistral",
    "deepseek": "deepseek",
    "xai": "x-ai",
    "together_ai": "together",
    "dashscope": "dashscope",
}
PREFIXES = (*PROVIDERS, "vertex_ai")
RATES = {
    "input": ["input_cost_per_token"],
    "output": ["output_cost_per_token", "output_cost_per_reasoning_token"],
    "cache_read": ["cache_read_input_token_cost"],
    "cache_write": ["cache_creation_input_token_cost"],
    "cache_write_long": [
        "cache_creation_input_token_cost_above_1hr",
        "cache_creation_input_token_cost_above_12hr",
    ],
    "audio_input": ["input_cost_per_audio_token"],
    "audio_cache_read": ["cache_read_input_audio_token_cost"],
    "image_input": ["input_cost_per_image_token"],
    "audio_output": ["output_cost_per_audio_token"],
    "image_output": ["output_cost_per_image_token"],
}
# Providers whose output limit leaves out reasoning.
UNLIMITED_REASONING = {"x-ai", "dashscope"}


def band(entry: Entry, above: int, suffix: str = "") -> Entry:
    """The rates, in dollars per million tokens, for prompts of more than `above` tokens."""
    rates: Entry = {"above": above} if above else {}
    for name, keys in RATES.items():
        if price := max(entry.get(key + suffix) or 0 for key in keys):
            rates[name] = round(price * 1e6, 6)
    return rates


def bands(entry: Entry) -> list[Entry]:
    if steps := entry.get("tiered_pricing"):
        found = [band(step, int(step["range"][0])) for step in steps if "range" in step]
    else:
        matches = (re.fullmatch(r"input_cost_per_token(_above_(\d+)k_tokens)", key) for key in entry)
        found = [band(entry, 0), *(band(entry, int(m[2]) * 1000, m[1]) for m in matches if m)]
    return sorted((b for b in found if "input" in b), key=lambda b: b.get("above", 0))


def tiers(entry: Entry) -> dict[str, list[float]]:
    """What each service tier multiplies the input and output rates by."""
    factors = {}
    for tier in ("flex", "balanced", "priority", "ultrafast"):
        pairs = [
            (entry.get(f"{side}_cost_per_token_{tier}"), entry.get(f"{side}_cost_per_token"))
            for side in ("input", "output")
        ]
        ratios = [round(price / standard, 4) for price, standard in pairs if price and standard]
        if len(ratios) == len(pairs):
            factors[tier] = ratios
    if fast := entry.get("provider_specific_entry", {}).get("fast"):
        factors["fast"] = [fast, fast]
    return factors


def regional(entry: Entry) -> float:
    uplifts = [value for key, value in entry.items() if key.startswith("regional_") and "uplift" in key]
    return float(max([entry.get("provider_specific_entry", {}).get("us", 0), *uplifts]))


def mode_of(provider: str, entry: Entry) -> str | None:
    # Gemini's image models are called like its text models.
    is_conversational = provider == "google" and entry["mode"] == "image_generation"
    return None if is_conversational else MODES[entry["mode"]]


def is_wanted(provider: str, model: str, entry: Entry) -> bool:
    if entry.get("mode") not in MODES:
        return False
    if MODES[entry["mode"]] in {None, "embedding"}:
        # On these two a slash marks a region or a commitment, which no request names.
        return not (provider in {"aws", "azure"} and "/" in model)
    if provider == "google":
        return entry["mode"] == "image_generation" and "output_cost_per_image_token" in entry
    if entry["mode"] == "realtime":
        return provider in {"openai", "azure"} and "input_cost_per_token" in entry and "/" not in model
    is_priced = entry.keys() & {"input_cost_per_token", "input_cost_per_character", "input_cost_per_second"}
    return provider in MEDIA_PROVIDERS and bool(is_priced)


def row(provider: str, model: str, entry: Entry) -> Entry:
    mode = mode_of(provider, entry)
    if mode == "speech":
        # All of its output is audio.
        entry = entry | {"output_cost_per_token": entry.get("output_cost_per_audio_token")}
    if mode not in {"image", "realtime"}:
        # Only these APIs report input images apart from text.
        entry = entry | {"input_cost_per_image_token": None}
    if mode != "realtime":
        entry = entry | {"cache_read_input_audio_token_cost": None}
    # Beside token rates, LiteLLM's price for a second is only an estimate.
    units = entry if mode in {"speech", "transcription"} and not bands(entry) else {}
    fields = {
        "id": f"{provider}/{model}",
        "mode": mode,
        "deprecated": "deprecation_date" in entry,
        "character": units.get("input_cost_per_character"),
        "second": units.get("input_cost_per_second"),
        "context": int(entry.get("max_input_tokens") or 0),
        "max_output": int(entry.get("max_output_tokens") or 0),
        "bands": bands(entry),
        "tiers": tiers(entry),
        "regional": regional(entry),
        "search": max(entry.get("search_context_cost_per_query", {}).values(), default=0),
        "reasons_past_limit": provider in UNLIMITED_REASONING and entry.get("supports_reasoning"),
    }
    return {key: value for key, value in fields.items() if value}


def rows(price_list: dict[str, Entry]) -> list[Entry]:
    found: dict[str, Entry] = {}
    for theirs, provider in PROVIDERS.items():
        for name, entry in price_list.items():
            if entry.get("litellm_provider") != theirs:
                continue
            prefix, _, rest = name.partition("/")
            model = (rest if prefix in PREFIXES else name).lower()
            if not is_wanted(provider, model, entry):
                continue
            new = row(provider, model, entry)
            found[new["id"]] = new | found.get(new["id"], {})
    return [found[key] for key in sorted(found)]


def plain(value: Any) -> Any:
    """A genai-prices object as it appears in that project's JSON feed."""
    if isinstance(value, ModelPrice) or dataclasses.is_dataclass(value):
        return {key.rstrip("_"): plain(item) for key, item in vars(value).items() if item is not None}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat().replace("+00:00", "Z")
    return value


def compact(entry: Entry) -> str:
    return json.dumps(entry, separators=(",", ":"))


def provider_json(provider: Provider) -> str:
    """Only what pricing a call needs, with one model a line so that a diff shows what changed."""
    entry = plain(provider)
    models = []
    for model in entry["models"]:
        kept = {key: model[key] for key in ("id", "match", "context_window", "prices") if key in model}
        if variants := [
            v for v in model.get("price_variants", []) if v["when"].keys() & {"service_tier", "speed"}
        ]:
            kept["price_variants"] = variants
        models.append(compact(kept))
    keys = ("id", "name", "api_pattern", "model_match", "provider_match", "fallback_model_providers")
    opening = compact({key: entry[key] for key in keys if key in entry}).removesuffix("}")
    return opening + ',"models":[\n' + ",\n".join(models) + "\n]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("wheel", help="a LiteLLM wheel")
    with zipfile.ZipFile(parser.parse_args().wheel) as wheel:
        price_list = json.loads(wheel.read(PRICE_LIST))
    LIMITS_FILE.write_text("".join(compact(entry) + "\n" for entry in rows(price_list)))
    PRICES_FILE.write_text("[" + ",\n".join(map(provider_json, providers)) + "]\n")
    DATE_FILE.write_text(f"{datetime.datetime.now(datetime.UTC).date()}\n")


if __name__ == "__main__":
    main()
