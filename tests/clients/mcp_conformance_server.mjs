// usage: mcp_conformance_server.mjs NODE_MODULES
// The official SDK's server, with the tools, resources and prompts that the conformance suite asks for by name.

import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { createRequire } from "node:module";

const require = createRequire(`${process.argv[2]}/`);
const { Server } = require("@modelcontextprotocol/sdk/server/index.js");
const { StreamableHTTPServerTransport } = require("@modelcontextprotocol/sdk/server/streamableHttp.js");
const { ResultSchema } = require("@modelcontextprotocol/sdk/types.js");

const text = (words) => ({ type: "text", text: words });
const image = { type: "image", mimeType: "image/png", data: "AAAA" };
const embedded = (uri) => ({ type: "resource", resource: { uri, mimeType: "text/plain", text: "Inside." } });
const titled = ["a", "b"].map((value) => ({ const: value, title: value.toUpperCase() }));

async function ask(call, method, params) {
  return [text(JSON.stringify(await call.sendRequest({ method, params }, ResultSchema)))];
}

const elicit = (call, properties) =>
  ask(call, "elicitation/create", { message: "Which?", requestedSchema: { type: "object", properties } });

async function notifyThrice(call, method, params) {
  await Promise.all([0, 50, 100].map((step) => call.sendNotification({ method, params: params(step) })));
  // Clients drop a notification that they handle after the result.
  await new Promise((resolve) => setTimeout(resolve, 500));
  return [text("Done.")];
}

const tools = {
  test_simple_text: () => [text("Hello.")],
  test_image_content: () => [image],
  test_audio_content: () => [{ type: "audio", mimeType: "audio/wav", data: "AAAA" }],
  test_embedded_resource: () => [embedded("test://inside")],
  test_multiple_content_types: () => [text("Hello."), image, embedded("test://inside")],
  test_error_handling: () => [text("It broke.")],
  test_tool_with_logging: (call) => notifyThrice(call, "notifications/message", (data) => ({ level: "info", data })),
  test_tool_with_progress: (call, { _meta }) =>
    notifyThrice(call, "notifications/progress", (progress) => ({ ..._meta, progress, total: 100 })),
  test_sampling: (call) =>
    ask(call, "sampling/createMessage", { messages: [{ role: "user", content: text("Hello.") }], maxTokens: 9 }),
  test_elicitation: (call) => elicit(call, { username: { type: "string" }, email: { type: "string" } }),
  test_elicitation_sep1034_defaults: (call) =>
    elicit(call, {
      name: { type: "string", default: "John Doe" },
      age: { type: "integer", default: 30 },
      score: { type: "number", default: 95.5 },
      status: { type: "string", enum: ["active", "inactive", "pending"], default: "active" },
      verified: { type: "boolean", default: true },
    }),
  test_elicitation_sep1330_enums: (call) =>
    elicit(call, {
      untitledSingle: { type: "string", enum: ["a", "b"] },
      titledSingle: { type: "string", oneOf: titled },
      legacyEnum: { type: "string", enum: ["a", "b"], enumNames: ["A", "B"] },
      untitledMulti: { type: "array", items: { type: "string", enum: ["a", "b"] } },
      titledMulti: { type: "array", items: { anyOf: titled } },
    }),
};

const prompts = {
  test_simple_prompt: () => text("Hello."),
  test_prompt_with_arguments: (given) => text(JSON.stringify(given)),
  test_prompt_with_embedded_resource: (given) => embedded(given.resourceUri),
  test_prompt_with_image: () => image,
};

const listed = (all, more) => Object.keys(all).map((name) => Object.assign({ name, description: name }, more));
const methods = {
  "tools/list": () => ({ tools: listed(tools, { inputSchema: { type: "object" } }) }),
  "tools/call": async (params, call) => ({
    content: await tools[params.name](call, params),
    isError: params.name === "test_error_handling",
  }),
  "prompts/list": () => ({ prompts: listed(prompts) }),
  "prompts/get": (params) => ({ messages: [{ role: "user", content: prompts[params.name](params.arguments) }] }),
  "resources/list": () => ({ resources: [{ uri: "test://static-text", name: "text", description: "Text." }] }),
  "resources/read": ({ uri }) => ({
    contents: [uri.endsWith("binary") ? { uri, mimeType: "image/png", blob: "AAAA" } : { uri, mimeType: "text/plain", text: uri }],
  }),
  "resources/subscribe": () => ({}),
  "resources/unsubscribe": () => ({}),
  "completion/complete": () => ({ completion: { values: [] } }),
};

const sessions = new Map();

async function newSession() {
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (id) => sessions.set(id, transport),
    enableDnsRebindingProtection: true,
    allowedHosts: [address()],
  });
  const capabilities = { tools: {}, prompts: {}, resources: { subscribe: true }, logging: {}, completions: {} };
  const server = new Server({ name: "tests", version: "1" }, { capabilities });
  server.fallbackRequestHandler = async ({ method, params }, call) => methods[method](params, call);
  await server.connect(transport);
  return transport;
}

const listener = createServer(async (request, response) => {
  const transport = sessions.get(request.headers["mcp-session-id"]) ?? (await newSession());
  await transport.handleRequest(request, response);
});
const address = () => `127.0.0.1:${listener.address().port}`;
listener.listen(0, "127.0.0.1", () => console.log("listening on", address()));
