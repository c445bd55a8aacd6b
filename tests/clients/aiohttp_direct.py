"""aiohttp as it comes, which ignores the proxy variables. Prints a line for each reply."""

import asyncio
import os

import aiohttp


async def main():
    async with aiohttp.ClientSession() as session:
        key = {"authorization": f"Bearer {os.environ['API_TOKEN']}"}
        secure = await session.post("https://api.test/", headers=key, data="hello")
        print(secure.status, await secure.text())
        plain = await session.get("http://api.test/")
        print(plain.status, await plain.text())
        refused = await session.get("https://other.test/")
        print(refused.status, (await refused.json())["error"]["code"])


asyncio.run(main())
