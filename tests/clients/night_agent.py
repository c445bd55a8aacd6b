"""usage: night_agent.py MODEL TASK..  An OpenAI Agents SDK agent with a shell, MCP and child runs."""

import asyncio
import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

from agents import Agent, Runner, function_tool, set_tracing_disabled
from agents.mcp import MCPServerStreamableHttp


@function_tool
def shell(command: str) -> str:
    return subprocess.check_output(command, shell=True, text=True)


@function_tool
def write_file(path: str, content: str) -> str:
    Path(path).write_text(content)
    return "written"


@function_tool
def fetch(url: str) -> str:
    return urllib.request.urlopen(url).read().decode()


@function_tool
def delegate(model: str, task: str) -> str:
    child = json.load(urllib.request.urlopen("http://tollgate.internal/runs", b'{"budget_usd": 0.1}'))
    return subprocess.check_output(
        [sys.executable, __file__, model, task], env=os.environ | child["env"], text=True
    )


async def main(model, *tasks):
    agent = Agent(name=model, model=model, tools=[shell, write_file, fetch, delegate])
    if model == "planner":
        server = MCPServerStreamableHttp({"url": "http://api.test/mcp"}, client_session_timeout_seconds=300)
        await server.connect()
        agent.mcp_servers.append(server)
    for task in tasks:
        result = Runner.run_streamed(agent, task)
        async for _ in result.stream_events():
            pass
        print(result.final_output, flush=True)
    for server in agent.mcp_servers:
        await server.cleanup()


set_tracing_disabled(True)
asyncio.run(main(*sys.argv[1:]))
