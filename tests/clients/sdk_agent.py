"""An ordinary agent that knows nothing of Tollgate. It follows plan.json and prints what happened."""

import json
import os
import sys
import urllib.error
import urllib.request
from pathlib import Path

import anthropic
import openai

gpt = openai.OpenAI()
claude = anthropic.Anthropic()


def ask(call):
    request = {**call["request"], "extra_headers": {"x-recording": call["id"]}}
    match call["api"], bool(request.get("stream")):
        case "openai-chat", False:
            return gpt.chat.completions.create(**request).choices[0].message.content
        case "openai-chat", True:
            chunks = gpt.chat.completions.create(**request)
            return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        case "openai-responses", False:
            return gpt.responses.create(**request).output_text
        case "openai-responses", True:
            events = gpt.responses.create(**request)
            return "".join(event.delta for event in events if event.type == "response.output_text.delta")
        case "anthropic", False:
            blocks = claude.messages.create(**request).content
            return "".join(block.text for block in blocks if block.type == "text")
        case "anthropic", True:
            del request["stream"]
            with claude.messages.stream(**request) as stream:
                return stream.get_final_text()


def status_of(method, url):
    try:
        return urllib.request.urlopen(urllib.request.Request(url, method=method)).status
    except urllib.error.HTTPError as refusal:
        return refusal.code


def loop(call):
    try:
        for _ in range(500):
            ask(call)
    except anthropic.APIStatusError as refusal:
        return {"status": refusal.status_code, "message": refusal.message}


plan = json.loads(Path("plan.json").read_text())
result = {"environment": dict(os.environ), "answers": [ask(call) for call in plan["calls"]]}
result["closed_status"] = status_of("GET", plan["closed_url"])
print("agent: deleting", file=sys.stderr, flush=True)
result["delete_status"] = status_of("DELETE", "https://api.test/repos/site")
result["loop"] = loop(plan["calls"][-1])
print(json.dumps(result))
