// npm's oidc-provider on loopback: `node oidc_provider.mjs TOOLS CLIENT_SECRET`.
// It prints its issuer, and reads the address to which it may send browsers back. Any password will do.

import { once } from "node:events";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const [tools, secret] = process.argv.slice(2);
const { default: Provider } = await import(createRequire(`${tools}/oidc/lib/`).resolve("oidc-provider"));

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${server.address().port}`;
console.log(`issuer ${issuer}`);
const [back] = await once(createInterface({ input: process.stdin }), "line");

const claimsOf = (sub) => ({
  sub,
  email: `${sub}@example.com`,
  email_verified: sub !== "root",
  groups: ["kim", "lee"].includes(sub) ? ["sre"] : [],
});
const provider = new Provider(issuer, {
  clients: [{ client_id: "tollgate", client_secret: secret, redirect_uris: [back] }],
  claims: { email: ["email", "email_verified"], groups: ["groups"] },
  pkce: { required: () => true },
  findAccount: (_, accountId) => ({ accountId, claims: () => claimsOf(accountId) }),
});
server.on("request", provider.callback());
console.log("ready");
