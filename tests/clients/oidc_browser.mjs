// People who follow a link to a held call and sign in at the provider: `node oidc_browser.mjs PLAYWRIGHT CHROMIUM LINK`.
// It prints the token that the last of them makes.

import assert from "node:assert/strict";
import { createRequire } from "node:module";

const [playwright, executablePath, link] = process.argv.slice(2);
const { chromium } = createRequire(import.meta.url)(playwright);
// The provider's pages ask for a web font.
const onlyLoopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1";
const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic", onlyLoopback] });
const faults = [];
let page;

const button = (name) => page.getByRole("button", { name, exact: true });
const sees = (text) => page.getByText(text).first().waitFor();

async function visitProvider() {
  await page?.context().close();
  page = await browser.newPage();
  page.on("pageerror", (error) => faults.push(error.message));
  await page.goto(link);
  await button("Continue with single sign-on").click();
}

async function signIn(login) {
  await visitProvider();
  await page.locator("[name=login]").fill(login);
  await page.locator("[name=password]").fill("any");
  await button("Sign-in").click();
  await button("Continue").click();
}

try {
  await visitProvider();
  await page.getByRole("link", { name: "Cancel" }).click();
  await sees("The provider did not sign you in (access_denied).");

  await signIn("root");
  await sees("no verified email address");

  await signIn("kim");
  await button("Approve once").click();
  await sees("You said yes. It waits for somebody else.");
  assert.equal(page.url(), link);
  assert.equal(await button("Approve once").count(), 0);

  await signIn("lee");
  await button("Approve once").click();
  await sees("Once, by kim@example.com and lee@example.com (console)");
  await button("Get a token").click();
  await button("Make it").click();
  console.log((await page.locator("dialog pre").textContent()).split("TOLLGATE_TOKEN=")[1]);
  assert.deepEqual(faults, []);
} finally {
  await browser.close();
}
