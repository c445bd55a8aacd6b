// usage: mcp_client.mjs NODE_MODULES sdk|client http|sse|stdio REVISION TARGET..
// Obeys `list` and `call TOOL PATH` on stdin. `sdk` is version 1 of the SDK, and `client` version 2.

import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const [modules, version, kind, revision, target, ...args] = process.argv.slice(2);
const parts = version === "sdk" ? ["index", "sse", "stdio", "streamableHttp"].map((part) => `/client/${part}.js`) : ["", "/stdio"];
const require = createRequire(`${modules}/`);
const sdk = Object.assign({}, ...parts.map((part) => require(`@modelcontextprotocol/${version}${part}`)));

const transport = {
  http: () => new sdk.StreamableHTTPClientTransport(new URL(target)),
  sse: () => new sdk.SSEClientTransport(new URL(target)),
  stdio: () => new sdk.StdioClientTransport({ command: target, args }),
}[kind]();
let agreed;
const tell = transport.setProtocolVersion?.bind(transport);
transport.setProtocolVersion = (chosen) => {
  agreed = chosen;
  tell?.(chosen);
};
const options = revision >= "2026" ? { versionNegotiation: { mode: "auto" } } : {};
const client = new sdk.Client({ name: "tests", version: "1" }, options);
await client.connect(transport);
console.log("revision", agreed);

for await (const line of createInterface({ input: process.stdin })) {
  const [order, name, path] = line.split(" ");
  if (order === "list") {
    const { tools } = await client.listTools();
    console.log(...tools.map((tool) => tool.name).toSorted());
  } else {
    const result = await client.callTool({ name, arguments: { path } });
    console.log(result.isError ? "error:" : "ok:", result.content[0].text);
  }
}
await client.close();
