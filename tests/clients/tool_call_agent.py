"""Asks each model API for tool calls through its official SDK, and prints what the SDK made of them."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import botocore
import botocore.config
import botocore.session
import openai
from google import genai

MODEL = "test-model"
HELLO = [{"role": "user", "content": "Hello"}]


def chat(headers, stream, **options):
    api = openai.OpenAI(api_key="none", default_headers=headers, **options).chat.completions
    if stream:
        with api.stream(model=MODEL, messages=HELLO) as events:
            reply = events.get_final_completion()
    else:
        reply = api.create(model=MODEL, messages=HELLO)
    choice = reply.choices[0]
    functions = [call.function for call in choice.message.tool_calls or []]
    calls = [(function.name, json.loads(function.arguments)) for function in functions]
    return choice.message.content, calls, choice.finish_reason


def impatient_chat(headers, stream):
    return chat(headers, stream, timeout=2, max_retries=10)


def responses(headers, stream):
    api = openai.OpenAI(api_key="none", default_headers=headers).responses
    if stream:
        with api.stream(model=MODEL, input="Hello") as events:
            text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            reply = events.get_final_response()
        assert text == reply.output_text
    else:
        reply = api.create(model=MODEL, input="Hello")
    calls = [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"]
    return reply.output_text, calls, None


def messages(headers, stream):
    api = anthropic.Anthropic(api_key="none", default_headers=headers).messages
    if stream:
        with api.stream(model=MODEL, messages=HELLO, max_tokens=100) as events:
            reply = events.get_final_message()
    else:
        reply = api.create(model=MODEL, messages=HELLO, max_tokens=100)
    text = "".join(block.text for block in reply.content if block.type == "text")
    calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
    return text, calls, reply.stop_reason


def generate_content(headers, stream):
    with genai.Client(api_key="none", http_options={"headers": headers}) as client:
        if stream:
            replies = list(client.models.generate_content_stream(model=MODEL, contents="Hello"))
        else:
            replies = [client.models.generate_content(model=MODEL, contents="Hello")]
    text = "".join(part.text or "" for reply in replies for part in reply.parts)
    calls = [(call.name, call.args) for reply in replies for call in reply.function_calls or []]
    return text, calls, None


def interactions(headers, stream):
    with genai.Client(api_key="none", http_options={"headers": headers}) as client:
        reply = client.interactions.create(model=MODEL, input="Hello", stream=stream)
        events = list(reply) if stream else []
    if not stream:
        text = "".join(
            part.text for step in reply.steps if step.type == "model_output" for part in step.content
        )
        calls = [(step.name, step.arguments) for step in reply.steps if step.type == "function_call"]
        return text, calls, reply.status
    steps = [event.step for event in events if event.event_type == "step.start"]
    deltas = [event.delta for event in events if event.event_type == "step.delta"]
    names = [step.name for step in steps if step.type == "function_call"]
    arguments = [json.loads(delta.arguments) for delta in deltas if delta.type == "arguments_delta"]
    text = "".join(delta.text for delta in deltas if delta.type == "text")
    return text, list(zip(names, arguments, strict=True)), events[-1].interaction.status


def converse(headers, stream):
    client = botocore.session.Session().create_client(
        "bedrock-runtime",
        region_name="us-east-1",
        verify=os.environ["SSL_CERT_FILE"],
        aws_access_key_id="none",
        aws_secret_access_key="none",
        config=botocore.config.Config(signature_version=botocore.UNSIGNED),
    )
    client.meta.events.register("before-send", lambda request, **_: request.headers.update(headers))
    request = {"modelId": MODEL, "messages": [{"role": "user", "content": [{"text": "Hello"}]}]}
    if not stream:
        reply = client.converse(**request)
        blocks = reply["output"]["message"]["content"]
        calls = [
            (block["toolUse"]["name"], block["toolUse"]["input"]) for block in blocks if "toolUse" in block
        ]
        return "".join(block.get("text", "") for block in blocks), calls, reply["stopReason"]
    events = list(client.converse_stream(**request)["stream"])

    def all_of(kind):
        return [event[kind] for event in events if kind in event]

    deltas = [event["delta"] for event in all_of("contentBlockDelta")]
    names = [event["start"]["toolUse"]["name"] for event in all_of("contentBlockStart")]
    arguments = [json.loads(delta["toolUse"]["input"]) for delta in deltas if "toolUse" in delta]
    text = "".join(delta.get("text", "") for delta in deltas)
    return text, list(zip(names, arguments, strict=True)), all_of("messageStop")[0]["stopReason"]


def ask(case):
    api, stream, asked = case
    n = f"{api.__name__}-{stream}"
    text, calls, end = api({"x-calls": asked, "x-n": n}, stream)
    return {"n": n, "asked": asked, "text": text, "calls": calls, "end": end}


APIS = [chat, responses, messages, generate_content, interactions, converse]
WAYS = [(api, stream) for api in APIS for stream in (False, True)]

results = []
for way in WAYS:
    results += [ask((*way, asked)) for asked in ("rm", "rm,ls")]
    print(f"agent: {results[-1]['n']} was rewritten", file=sys.stderr, flush=True)
held = [(*way, "deploy") for way in [*WAYS, (impatient_chat, False)]]
with ThreadPoolExecutor(len(held)) as pool:
    results += pool.map(ask, held)
print(json.dumps(results))
