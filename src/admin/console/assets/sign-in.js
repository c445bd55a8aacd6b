// Signing in through the OIDC provider, and the token with which a person then launches runs.

import { post, signIn } from "./api.js";
import { dialog, h } from "./dom.js";
import { when } from "./format.js";

/** The sealed secrets of the sign-in stay in this tab, so that no link from elsewhere can finish one. */
export async function goToProvider() {
  const { url, flow } = await post("/sign-in/oidc");
  sessionStorage.setItem("sign-in", JSON.stringify({ flow, page: location.pathname }));
  location.assign(url);
}

export async function returnFromProvider() {
  const reply = new URLSearchParams(location.search);
  const { flow = "", page = "/" } = JSON.parse(sessionStorage.getItem("sign-in")) ?? {};
  sessionStorage.removeItem("sign-in");
  history.replaceState(null, "", location.origin + page);
  // Anybody can write a link to this page, so only an error's code is shown and none of its prose.
  const error = reply.get("error")?.match(/^\w{0,40}/)[0];
  if (error !== undefined) throw new Error(`The provider did not sign you in (${error}).`);
  await signIn({ oidc: { flow, code: reply.get("code") ?? "", state: reply.get("state") ?? "" } });
}

export function showLaunchToken() {
  const about = h("p", "It lets ", h("code", "tollgate run"), " on your machine start runs here in your name, for a week.");
  const act = async () => {
    const { token, profiles, expires_at: until } = await post("/tokens/own");
    const lines = h("pre.body", `export TOLLGATE_URL=${location.origin}\nexport TOLLGATE_TOKEN=${token}`);
    const limits = h("p", `It is shown only now, and works until ${when(until)}. Profiles: ${profiles.join(", ")}.`);
    dialog("Your token", [lines, limits]);
  };
  dialog("Make a token?", about, { label: "Make it", tone: "primary", act });
}
