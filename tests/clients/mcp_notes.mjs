// An MCP server on stdio that needs no packages. Its tool `recall` reads notes.txt beside this script.

import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";

const recall = { name: "recall", inputSchema: { type: "object" }, annotations: { readOnlyHint: true } };
const results = {
  initialize: ({ protocolVersion }) => ({
    protocolVersion,
    capabilities: { tools: {} },
    serverInfo: { name: "notes", version: "1" },
  }),
  "tools/list": () => ({ tools: [recall] }),
  "tools/call": () => ({
    content: [{ type: "text", text: readFileSync(new URL("notes.txt", import.meta.url), "utf8") }],
  }),
};

for await (const line of createInterface({ input: process.stdin })) {
  const { id, method, params } = JSON.parse(line);
  const unknown = { error: { code: -32601, message: "no such method" } };
  const answer = method in results ? { result: results[method](params) } : unknown;
  if (id !== undefined) console.log(JSON.stringify({ jsonrpc: "2.0", id, ...answer }));
}
