// Uses both of Node's built-in clients, and prints a line for each reply.
import { once } from "node:events";
import https from "node:https";
import { text } from "node:stream/consumers";

const headers = { authorization: `Bearer ${process.env.API_TOKEN}` };

const secure = await fetch("https://api.test/", { method: "POST", headers, body: "hello" });
console.log(secure.status, await secure.text());

const plain = await fetch("http://api.test/");
console.log(plain.status, await plain.text());

const refused = await fetch("https://other.test/");
console.log(refused.status, (await refused.json()).error.code);

const [reply] = await once(https.get("https://api.test/", { headers }), "response");
console.log(reply.statusCode, await text(reply));
