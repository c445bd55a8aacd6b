// Calls to the admin API.

import { freshness } from "./stale.js";

/** A call with no answer after this long is given up, or a lost connection would stop a page for good. */
const PATIENCE = 60_000;
/** How long a refresh may take before the page says that it is out of date. */
const SLOW = 5000;

/** Fires `online`, `offline`, `signedout`, and `switched` when another tab has signed in. */
export const connection = new EventTarget();

// The session's key is kept here because, unlike a cookie, this is not shared with the host's other ports.
const stored = () => JSON.parse(localStorage.getItem("session"));
// A tab calls only with the session whose name it shows. Once another has signed in, that one is refused.
let current = stored();
export const session = () => current;

/** Takes over a sign-in or sign-out from another tab. */
function adoptStored() {
  if (stored()?.key === current?.key) return;
  current = stored();
  connection.dispatchEvent(new Event(current ? "switched" : "signedout"));
}
addEventListener("storage", adoptStored);

/** The server decides. This only hides what it would refuse. */
export const hasRole = (...roles) => roles.some((role) => session()?.roles.includes(role));

export async function call(path, { body, headers, signal, patience = PATIENCE } = {}) {
  const key = session()?.key;
  const limits = [signal, AbortSignal.timeout(patience)].filter(Boolean);
  const request = { signal: AbortSignal.any(limits), headers: { "tollgate-session": key ?? "", ...headers } };
  if (body) {
    Object.assign(request, { method: "POST", body: JSON.stringify(body) });
    request.headers["content-type"] = "application/json";
  }
  const reply = await fetch(`/v1${path}`, request).catch(() => null);
  signal?.throwIfAborted();
  const isAnswer = reply && (reply.ok || reply.status === 304);
  // A reverse proxy's own error page also means that Tollgate is gone.
  const problem = isAnswer ? null : await reply?.json().catch(() => null);
  connection.dispatchEvent(new Event(isAnswer || problem ? "online" : "offline"));
  if (isAnswer) return reply;
  if (reply?.status === 401 && path !== "/sign-in") forget(key);
  const message = problem?.message ?? "Tollgate did not answer";
  throw Object.assign(new Error(`${message[0].toUpperCase()}${message.slice(1)}.`), { code: problem?.code });
}

export const get = async (path, signal) => (await call(path, { signal })).json();
export const post = async (path, body = {}, headers = {}) => (await call(path, { body, headers })).json();

export async function signIn(credential) {
  current = await post("/sign-in", credential);
  localStorage.setItem("session", JSON.stringify(current));
}

/** If this fails, the session still works and is kept, so that the person can try again. */
export async function signOut() {
  const { key } = current;
  await call("/sign-out", { body: {} });
  forget(key);
}

function forget(key) {
  if (stored()?.key === key) localStorage.removeItem("session");
  adoptStored();
}

export const sleep = (millis) => new Promise((resolve) => setTimeout(resolve, millis));

/** Refreshes a page while it is seen, until `signal` ends it. The page says so if that stops working. */
export async function keepFresh(refresh, signal) {
  const attempt = freshness(signal);
  await sleep(2000);
  while (!signal.aborted) {
    if (!document.hidden) await attempt(refresh, SLOW);
    await sleep(2000);
  }
}
