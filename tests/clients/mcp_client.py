"""usage: mcp_client.py http|sse|stdio REVISION TARGET.. Obeys `list` and `call TOOL PATH` on stdin."""

import asyncio
import sys

from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client


async def main(transport, revision, target, *args):
    if transport == "stdio":
        target = StdioServerParameters(command=target, args=list(args))
    elif transport == "sse":
        target = sse_client(target)
    async with Client(target, mode="auto" if revision >= "2026" else "legacy", cache=None) as client:
        print("revision", client.protocol_version, flush=True)
        while words := (await asyncio.to_thread(sys.stdin.readline)).split():
            if words == ["list"]:
                print(*sorted(tool.name for tool in (await client.list_tools()).tools), flush=True)
            else:
                result = await client.call_tool(words[1], {"path": words[2]})
                print("error:" if result.is_error else "ok:", result.content[0].text, flush=True)


asyncio.run(main(*sys.argv[1:]))
