// The frame around every page: signing in, navigation, and the state of the connection.

import { connection, get, hasRole, session, signIn, signOut } from "./api.js";
import { auditPage } from "./audit.js";
import { dialog, empty, facts, fill, form, h, toast } from "./dom.js";
import { number } from "./format.js";
import { shortcuts } from "./keyboard.js";
import { follow, onPending } from "./pending.js";
import { queuePage } from "./queue.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";
import { goToProvider, returnFromProvider, showLaunchToken } from "./sign-in.js";
import { spendPage } from "./spend.js";
import { staleNotice } from "./stale.js";
import { toolsPage } from "./tools.js";

// A page is `async (main, signal, id) => {}`, and `signal` ends when it is left. Its addresses are also in mod.rs.
const SECTIONS = [
  { name: "Approvals", href: "/", pages: [[/^\/(?:approvals\/([^/]+))?$/, queuePage]] },
  { name: "Runs", href: "/runs", pages: [[/^\/runs$/, runsPage], [/^\/runs\/([^/]+)$/, runPage]] },
  { name: "Audit log", href: "/audit", pages: [[/^\/audit$/, auditPage]] },
  { name: "Tools", href: "/tools", pages: [[/^\/tools$/, toolsPage]] },
  { name: "Spend", href: "/spend", pages: [[/^\/spend$/, spendPage]] },
];

const KEYS = [
  [["1", "2", "3", "4", "5"], "Approvals, runs, audit log, tools, spend"],
  [["j", "k"], "Next and previous call"],
  [["a", "Enter"], "Approve once"],
  [["r", "Enter"], "Approve for the rest of the run"],
  [["p", "Enter"], "Approve always, in this project"],
  [["d", "Enter"], "Deny; type a reason before Enter"],
  [["/"], "Search"],
  [["Esc"], "Clear the filter, leave a field or a dialog, or start afresh after stray keys"],
];

const brand = () => h("span.brand", h("img", { src: "/assets/icon.svg", alt: "" }), h("span", "Tollgate"));
const waiting = h("span.waiting");
const tabs = SECTIONS.map(({ name, href }) => h("a", { href }, name, href === "/" && waiting));
const banner = h(
  "div.banner",
  { role: "alert", hidden: true },
  h("strong", "Tollgate is not answering. "),
  "What you see may be out of date. The console of a run ends with the run; ",
  h("code", "tollgate console"),
  " opens another.",
);

let signedIn = new AbortController();
let visit = new AbortController();
let retry = null;

function go(address) {
  history.replaceState({ ...history.state, scrolledTo: scrollY }, "");
  history.pushState(null, "", address);
  scrollTo(0, 0);
  showPage();
}

async function showPage() {
  if (!session()) return;
  visit.abort();
  visit = new AbortController();
  retry = null;
  const { signal } = visit;
  const main = h("main");
  document.querySelector("main").replaceWith(main);
  const matches = ([pattern]) => pattern.test(location.pathname);
  const section = SECTIONS.find(({ pages }) => pages.some(matches));
  tabs.forEach((tab, at) => tab.setAttribute("aria-current", SECTIONS[at] === section ? "page" : "false"));
  const back = h("a", { href: "/" }, "Go to the approvals");
  if (!section) return fill(main, empty("There is no such page", back));
  const [pattern, page] = section.pages.find(matches);
  try {
    await page(main, signal, pattern.exec(location.pathname)[1]);
    // The browser has tried this on Back, but before there was anything to scroll.
    if (!signal.aborted && history.state?.scrolledTo) scrollTo(0, history.state.scrolledTo);
  } catch (error) {
    if (signal.aborted) return;
    fill(main, empty("This page cannot be shown", error.message, " ", back));
    if (!error.code) retry = showPage;
  }
}

function showKeys() {
  dialog("Keyboard", facts(KEYS.map(([keys, does]) => [keys.map((key) => h("kbd", key)), does])));
}

function notifyButton() {
  const onclick = async () => {
    if ((await Notification.requestPermission()) !== "default") button.remove();
  };
  const button = h("button.quiet.wide", { onclick }, "Notify me");
  return window.Notification?.permission === "default" && button;
}

function reportStillSignedIn(error) {
  if (error.code !== "unauthorized") toast(h("strong", "You are still signed in. "), error.message, " Try again.");
}

function showConsole() {
  signedIn.abort();
  signedIn = new AbortController();
  const { signal } = signedIn;
  const account = h(
    "div.account",
    notifyButton(),
    h("button.quiet.wide", { onclick: showKeys }, "Shortcuts"),
    session().oidc && hasRole("launcher") && h("button.quiet.wide", { onclick: showLaunchToken }, "Get a token"),
    h("span.wide.user", { title: session().roles.join(", ") }, session().user),
    h("button.quiet", { onclick: () => signOut().catch(reportStillSignedIn) }, "Sign out"),
  );
  fill(document.body, h("header.top", brand(), h("nav", tabs), account), h("main"), banner, staleNotice);
  follow(signal, go);
  onPending(({ length }) => {
    fill(waiting, length > 0 && number(length));
    document.title = length ? `(${length}) Tollgate` : "Tollgate";
  }, signal);
  const numbered = Object.fromEntries(SECTIONS.map(({ href }, at) => [at + 1, () => go(href)]));
  shortcuts({ ...numbered, "?": showKeys, "/": () => document.querySelector("[type=search]")?.focus() }, signal);
  showPage();
}

function showSignIn(notice) {
  signedIn.abort();
  visit.abort();
  document.title = "Sign in to Tollgate";
  const token = h("input", { type: "password", required: true, autocomplete: "off" });
  const name = h("input", { placeholder: "admin", autocomplete: "name" });
  const submit = async () => {
    await signIn({ token: token.value, by: name.value.trim() || undefined });
    showConsole();
  };
  const byToken = form(
    "form",
    submit,
    h("p", "Run ", h("code", "tollgate console"), " and open the link that it prints. Or paste a token."),
    h("label", h("span", "Token, from ", h("code", "tollgate token")), token),
    h("label", "Your name, if it is the admin token", name),
    h("button.primary", "Sign in"),
  );
  const box = h("div.panel.sign-in", brand(), h("h1", "Sign in"), notice && h("p.notice", notice), byToken);
  fill(document.body, h("main", box));
  const offer = ({ oidc }) => {
    if (!oidc) return;
    const byProvider = form("form", goToProvider, h("button.primary", "Continue with single sign-on"));
    box.append(byProvider, h("details", h("summary", "Use a token"), byToken));
  };
  get("/sign-in").then(offer, () => {});
}

async function start(address = location.href) {
  const code = new URLSearchParams(new URL(address).hash.slice(1)).get("code");
  let notice = null;
  if (code) {
    history.replaceState(null, "", location.pathname);
    await signIn({ code }).catch((error) => (notice = error.message));
  } else if (location.pathname === "/sign-in") {
    await returnFromProvider().catch((error) => (notice = error.message));
  }
  if (session()) showConsole();
  else showSignIn(notice);
}

connection.addEventListener("signedout", () => showSignIn("You are signed out."));
connection.addEventListener("switched", () => {
  showConsole();
  toast("You are now ", h("strong", session().user), ", who signed in from another tab.");
});
connection.addEventListener("offline", () => (banner.hidden = false));
connection.addEventListener("online", () => {
  if (!banner.hidden) retry?.();
  banner.hidden = true;
});
addEventListener("hashchange", ({ newURL }) => start(newURL));
addEventListener("popstate", showPage);
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='/']");
  if (!link || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(link.href);
});
start();
