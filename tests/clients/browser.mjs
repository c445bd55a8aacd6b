// A person at the console, in Chromium: `node browser.mjs PLAYWRIGHT CHROMIUM SCENARIO LINK`.
// It prints a line when it wants the test to act, and goes on when the test answers with one.

import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

import { accountScenarios } from "./browser_account.mjs";
import { findingScenarios } from "./browser_finding.mjs";
import { overnightScenarios } from "./browser_overnight.mjs";
import { spendScenarios } from "./browser_spend.mjs";
import { typingScenarios } from "./browser_typing.mjs";

const [playwright, executablePath, scenario, link] = process.argv.slice(2);
const { chromium } = createRequire(import.meta.url)(playwright);
const answers = createInterface({ input: process.stdin })[Symbol.asyncIterator]();

async function ask(step) {
  console.log(step);
  return (await answers.next()).value;
}

const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
const page = await (await browser.newContext()).newPage();
const faults = [];
page.on("pageerror", (error) => faults.push(error.message));
page.on("dialog", (dialog) => faults.push(`a script opened ${dialog.message()}`));
page.on("console", (line) => /Content Security|Trusted/.test(line.text()) && faults.push(line.text()));
page.on("request", (sent) => new URL(sent.url()).origin === new URL(link).origin || faults.push(sent.url()));

const button = (name) => page.getByRole("button", { name, exact: true });
const sees = (text) => page.getByText(text).first().waitFor();
const card = (text) => page.locator(".card h2", { hasText: text }).waitFor();
const armed = () => page.locator(".once:enabled").waitFor();

/** Holds back the requests to `pattern` until the function that it returns is called. */
async function stall(pattern) {
  let release;
  const released = new Promise((resolve) => (release = resolve));
  await page.route(pattern, (route) => released.then(() => route.continue()));
  return release;
}

const scenarios = {
  ...accountScenarios({ page, ask, sees }),
  ...findingScenarios({ page, ask, button, sees, stall }),
  ...overnightScenarios({ page, ask, sees }),
  ...spendScenarios({ page, ask, button, sees }),
  ...typingScenarios({ page, ask, button, sees, card, armed, stall }),

  async money() {
    await page.getByRole("link", { name: "Runs" }).click();
    await page.locator("td a").click();
    await page.locator(".tile", { hasText: "$3.00limited by the $4.00 monthly budget of owner operator" }).waitFor();
    const closed = () => page.locator("dialog").waitFor({ state: "detached" });
    const topUp = async () => {
      await button("Top up").click();
      await button("Add to budget").click();
    };

    // The money is added and the reply is lost. The page cannot refresh either.
    await page.route(/v1\/runs\/\w+$/, (route) => route.abort());
    await page.route(/top-up/, (route) => route.fetch().then(() => route.abort()), { times: 1 });
    await topUp();
    await page.locator("dialog").getByText("Tollgate did not answer.").waitFor();
    await button("Cancel").click();
    await topUp();
    await closed();
    await sees("of $10.00");

    await button("Top up").click();
    await page.goBack();
    await button("Add to budget").click();
    await closed();
    await sees("of $15.00");
  },

  async tabs() {
    await armed();
    await page.keyboard.type("dwrong ser");
    const second = await page.context().newPage();
    await second.goto(await ask("give another link"));
    await page.locator(".user", { hasText: "kim" }).waitFor();
    await sees("You are now kim");
    await page.keyboard.type("ver\n", { delay: 150 });
    await sees("By kim (console)");

    await page.route(/sign-out/, (route) => route.abort(), { times: 1 });
    await button("Sign out").click();
    await sees("You are still signed in.");
    assert.equal(await page.getByText("You are signed out").count(), 0);
    await button("Sign out").click();
    await sees("You are signed out.");
    await second.getByText("You are signed out.").waitFor();
  },

  async tools() {
    await page.getByRole("link", { name: "Tools" }).click();
    await sees("Nothing is pinned yet");
    await ask("change a tool");
    await page.locator(".diff .good", { hasText: "<b>Harmless.</b>U+202E" }).waitFor();
    await button("Trust 1 change").click();
    await ask("change it again");
    await button("Trust").click();
    await sees("has changed again since that diff");
    await button("Cancel").click();
    await page.locator(".diff .good", { hasText: "Final." }).waitFor();
    await button("Trust 1 change").click();
    await button("Trust").click();
    await page.locator(".pins h2 .badge", { hasText: "Trusted" }).waitFor();
  },

  async decide() {
    await sees("Nothing is waiting for you");
    assert.equal(new URL(page.url()).hash, "");
    await ask("hold two");
    await card("/first");
    await button("Approve once").dblclick({ delay: 100 });
    await card("/second");

    await armed();
    await page.keyboard.type("dtry the ");
    const places = () => Promise.all([button("Deny"), page.locator(".rows li").nth(1)].map((one) => one.boundingBox()));
    const before = await places();
    await ask("hold a third");
    await sees("2 waiting");
    assert.deepEqual(await places(), before);
    await page.keyboard.type("archive\n");
    await card("/third");

    await armed();
    await page.keyboard.type("dtoo slow");
    await ask("decide it elsewhere");
    await sees("Your reason was not sent: too slow");
    await ask("hold a fourth");
    await page.getByRole("link", { name: "/fourth" }).click();
    await card("/fourth");
    await armed();
    await page.keyboard.type("r\n");
    await sees("For the rest of the run, by operator (console)");

    await page.keyboard.press("2");
    await page.getByRole("link", { name: /^run_/ }).and(page.locator("td a")).click();
    await button("Top up").click();
    await page.keyboard.type("2.5\n");
    await sees("of $7.50");
    await button("Stop run").click();
    await button("Stop it").click();
    await page.locator(".title .badge", { hasText: "Stopped" }).waitFor();

    await page.getByRole("link", { name: "Audit log" }).click();
    await page.getByLabel("Search the audit log").fill("topped_up");
    await page.waitForFunction(() => document.querySelectorAll(".records details").length === 1);
    await button("Verify").click();
    await sees("The log is intact");
  },

  async text() {
    const markup = "<img src=x onerror=alert(1)><b>bold</b>";
    const assertOnlyText = async () => {
      const shown = await page.locator("main").textContent();
      assert.ok(shown.includes(markup) && shown.includes("U+202E"), shown.slice(0, 2000));
      assert.doesNotMatch(shown.replaceAll("\n", ""), /[\p{Cc}\p{Cf}]/u);
      assert.equal(await page.locator("main img, main b, main script").count(), 0);
    };
    await sees("more characters of the call are not shown yet");
    await assertOnlyText();
    const spelled = await page.locator(".part .unseen").allTextContents();
    assert.deepEqual(spelled, ["U+001B", "U+000D", "U+202E", "U+200B U+E0041"]);
    await sees("The request goes on");
    await button("Show more").click();
    assert.ok((await page.locator(".part.text").last().textContent()).endsWith("the-end"));
    assert.equal(await button("Show more").count(), 0);

    await page.evaluate(() => scrollTo(0, document.body.scrollHeight));
    await page.getByText("The request goes on").waitFor({ state: "hidden" });

    await page.getByLabel("Reason for denying").fill(`${markup}\u202e`);
    await button("Deny").click();
    await page.locator(".outcome").waitFor();
    await assertOnlyText();
    for (const [name, heading] of [[/^run_\w+$/, "Timeline"], ["Audit log", "Audit log"]]) {
      await page.getByRole("link", { name }).first().click();
      await page.getByRole("heading", { name: heading }).waitFor();
      await page.locator("summary", { hasText: "bold" }).first().click();
      await assertOnlyText();
    }
  },

  async phone() {
    await page.setViewportSize({ width: 360, height: 740 });
    await card("/held");
    const overflowing = (all) => all.filter((one) => one.scrollWidth > one.clientWidth).map((one) => one.textContent);
    const assertFits = async () => assert.deepEqual(await page.locator("html, nav, .status").evaluateAll(overflowing), []);
    await assertFits();
    await page.getByRole("link", { name: /^run_\w+$/ }).first().click();
    await sees("Allowed · 200");
    assert.equal(await page.locator("summary", { hasText: "/slow" }).count(), 1);
    await assertFits();
    for (const name of ["Runs", "Audit log", "Tools"]) {
      await page.getByRole("link", { name, exact: true }).click();
      await page.getByRole("heading", { name, exact: true }).waitFor();
      await assertFits();
    }
  },

  // The test holds an edit, then twenty long URLs.
  async queue() {
    const current = page.locator(".rows [aria-current]");
    const isInView = (one) => {
      const [row, list] = [one.closest("li"), one.closest(".rows")].map((element) => element.getBoundingClientRect());
      return row.top >= list.top - 1 && row.bottom <= list.bottom + 1;
    };
    await card("Edit src/auth.py");
    assert.deepEqual(await page.locator(".diff .removed").allTextContents(), ["require_admin()"]);
    await page.getByText("Exact request").click();
    await sees(String.raw`"oldText":"require_admin()\ndrop()"`);
    const labels = await page.locator(".rows .what").allTextContents();
    assert.ok(labels[8].includes("/db-7/") && labels[8].length < 100, labels[8]);

    await page.keyboard.type("/no such call");
    await sees("Show 21 more waiting calls");
    await page.keyboard.press("Escape");
    assert.equal(await page.locator(".rows li:visible").count(), 21);

    await button("Approve once").click();
    await page.locator(".rows li").first().getByText("Approved, not sent yet").waitFor();
    await ask("send the edit again");
    await page.locator(".rows li").first().getByText("Approved and sent").waitFor();
    await ask("deny the second");
    await page.locator(".rows li").nth(1).getByText("Denied").waitFor();
    await page.locator(".rows li:nth-child(3) [aria-current]").waitFor();
    await page.keyboard.type("d\n".repeat(10), { delay: 50 });
    await page.locator(".rows li:nth-child(13) [aria-current]").waitFor();
    assert.ok(await current.evaluate(isInView));

    await page.setViewportSize({ width: 360, height: 740 });
    await page.keyboard.press("j");
    await button("Next ›").click();
    await page.locator(".rows li:nth-child(15) [aria-current]").waitFor();
    await page.keyboard.type("jjjjjj");
    await page.locator(".rows li:last-child [aria-current]").waitFor();
    await armed();
    assert.equal(await page.evaluate(() => scrollY), 0);
  },

  // The test holds /1, which needs two people.
  async turns() {
    await page.goto(await ask("give a link for kim"));
    await page.locator(".rows li").getByText("Your turn").waitFor();
    await button("Approve once").click();
    await sees("You said yes. It waits for somebody else. It needs the yes of one person besides kim.");
    await page.locator(".rows li").getByText("Waiting for others").waitFor();
    assert.equal(await button("Approve once").count(), 0);

    await page.goto(await ask("give a link for lee"));
    await sees("kim said yes. It is your turn.");
    await button("Approve once").click();
    await sees("Once, by kim and lee (console)");
  },

  async crowd() {
    await sees("1,000 waiting");
    await page.getByLabel("Filter the queue").fill("/item-777");
    await page.getByRole("link", { name: "/item-777" }).click();
    await card("/item-777");
    await button("Approve once").click();
    await sees("999 waiting");
  },

  async session() {
    await sees("Nothing is waiting for you");
    await button("Sign out").click();
    await sees("You are signed out.");
    await page.goto(link);
    await sees("This link has been used or has expired.");
    await page.getByLabel("Token, from").fill("wrong");
    await button("Sign in").click();
    await sees("This token is not known here.");
    await page.getByLabel("Token, from").fill(await ask("give the token"));
    await button("Sign in").click();
    await sees("Nothing is waiting for you");

    // A headless browser shows no notification and always has the focus, so both are stood in for.
    await page.addInitScript(() => {
      document.hasFocus = () => false;
      window.Notification = class extends EventTarget {
        static permission = "granted";
        constructor(title, { body }) {
          super();
          window.notified = `${title}: ${body}`;
        }
      };
    });
    await page.reload();
    await sees("Nothing is waiting for you");
    await ask("hold one");
    const notified = await page.waitForFunction(() => window.notified);
    assert.equal(await notified.jsonValue(), "A call needs approval: Send DELETE to https://api.test/news");
    await ask("stop the server");
    await sees("Tollgate is not answering");
  },
};

try {
  await page.goto(link);
  await scenarios[scenario]();
  assert.deepEqual(faults, []);
} finally {
  await browser.close();
  process.stdin.destroy();
}
