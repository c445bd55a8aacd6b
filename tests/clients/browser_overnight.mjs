// The morning after the night of tests/e2e/frameworks/overnight.rs, for browser.mjs.

import assert from "node:assert/strict";

export function overnightScenarios({ page, ask, sees }) {
  const link = (name) => page.getByRole("link", { name, exact: true });
  const field = (name) => page.locator(".filters").getByLabel(name, { exact: true });
  const step = (text) => page.locator(".step", { hasText: text });
  const texts = async (found) => (await found.allInnerTexts()).map((text) => text.replace(/\s+/g, " ").trim());
  const fits = async () => assert.ok(await page.locator("html").evaluate((html) => html.scrollWidth <= html.clientWidth), page.url());

  /** Waits until the elements have these texts, or texts that match. */
  async function shows(selector, ...wanted) {
    const isAs = (text, at) => (wanted[at] instanceof RegExp ? wanted[at].test(text) : wanted[at] === text);
    for (const limit = Date.now() + 30_000; ; await page.evaluate(() => new Promise(requestAnimationFrame))) {
      const shown = await texts(page.locator(selector));
      if (shown.length === wanted.length && shown.every(isAs)) return;
      assert.ok(Date.now() < limit, `${selector} shows\n${shown.join("\n")}\nand not\n${wanted.join("\n")}`);
    }
  }

  async function findRuns([planner, coder, reviewer, lees]) {
    await link("Runs").click();
    await field("Owner").fill("lee");
    await shows("td a", lees);
    await link("Clear filters").click();
    await page.getByRole("button", { name: "team=red" }).first().click();
    await field("Order").selectOption("Most spent");
    await shows("td a", planner, coder, reviewer);
    await link(coder).click();
    await sees("Write fix.py");
    await page.goBack();
    await shows("td a", planner, coder, reviewer);
  }

  async function readAccount([planner, coder, reviewer]) {
    await link(planner).click();
    await shows(
      ".step:is(.command, .edit, .approval)",
      /Command Run DB_PASSWORD=\*\*\* wc -w notes\.txt$/,
      new RegExp(`Edit ${coder} ?Write fix\\.py$`),
      new RegExp(`Command ${reviewer} ?Run cat fix\\.py$`),
      /Refused Run rm notes\.txt .*no-rm/,
      /Approved ada \(cli\) approved once: Call the tool send on api\.test\/mcp/,
    );
    await shows(".step.tool.is-approved", /Call the tool send on api\.test\/mcp with \{"path":"fix\.py"\} Approved by ada/);
    await sees('Call the tool read on api.test/mcp with {"path":"tickets/7"}');
    await shows(
      ".total",
      "api.openai.com 11 requests$0.76",
      /^api\.test \d+ requests$/,
      "planner 7 calls$0.72",
      "coder 2 calls$0.0428",
      "reviewer 2 calls$0.000006",
      `${coder} default$0.0428`,
      `${reviewer} default$0.000006`,
      "Added fix.py",
    );
    for (const fact of ["agent.py planner 'Fix ticket 7' 'Send the fix'", "team=red", /\/work$/]) {
      await page.locator("dd", { hasText: fact }).waitFor();
    }
    await step("Write fix.py").locator("time").click();
    await sees("print('<b>fixed</b>')");
  }

  async function findRecords() {
    await link("Audit log").click();
    await field("Reason").fill("any");
    await shows(".records summary", /other\.test\/docs/, /shell.*no-rm/);
    await field("Host").fill("other.test");
    await shows(".records summary", /other\.test\/docs/);
    await link("Clear filters").click();
    await link("Clear filters").waitFor({ state: "hidden" });
    await field("Tool").fill("send");
    await field("Approver").fill("ada");
    await field("Kind").fill("request");
    await shows(".records summary", /Approved.*send on api\.test\/mcp/);
    await page.getByRole("button", { name: "Verify" }).click();
    await sees("The log is intact");
  }

  async function readSpend([planner, coder, reviewer], [yesterday, today]) {
    const exact = () => page.locator(".breakdown td.spent > [title]").evaluateAll((all) => all.map(({ title }) => title));
    const [kim, lee, total] = ["$0.762406014", "$0.0428", "$0.805206014"];
    await link("Spend").click();
    await page.getByLabel("Period").selectOption({ label: "Last 7 days" });
    await shows(".tile", "Spent $0.81 13 calls", /^On subscriptions \$0\.00 /, "Tokens in 13K 80% read from a cache", "Tokens out 13K");
    await shows(".budgets li", "owner kim · daily $0.70 left $0.10 of $0.80 spent", "owner lee · monthly $9.96 left $0.0428 of $10.00 spent");
    const columns = await page.locator(".column:has(span)").evaluateAll((all) => all.map(({ ariaLabel }) => ariaLabel));
    assert.match(columns.join("\n"), /^.*: \$0\.66, planner: \$0\.62, .*\n.*: \$0\.15, planner: \$0\.10, coder: \$0\.0428$/);
    for (const [label, names, amounts] of [
      ["Owner", ["kim", "lee"], [kim, lee]],
      ["Model", ["planner", "coder", "reviewer"], ["$0.7196", "$0.0856", "$0.000006014"]],
      ["Provider", ["openai"], [total]],
      ["Project", [/\/work$/, /\/work$/], [kim, lee]],
      ["Profile", ["default"], [total]],
      ["Label team", ["red", "blue"], [kim, lee]],
      ["Run", [planner, /^run_/, /^run_/, reviewer], ["$0.7196", lee, lee, "$0.000006014"]],
      ["Day", [yesterday, today], ["$0.659606014", "$0.1456"]],
    ]) {
      await page.getByLabel("First field").selectOption({ label });
      await shows(".breakdown td.name", ...names);
      assert.deepEqual(await exact(), [...amounts, total], label);
      if (label === "Run") await link(coder).waitFor();
    }
  }

  return {
    async overnight() {
      const { runs, days, lee } = JSON.parse(await ask("describe the night"));
      await findRuns(runs);
      await readAccount(runs);
      await findRecords();
      await readSpend(runs, days);

      await page.setViewportSize({ width: 360, height: 740 });
      await fits();
      await page.goto(new URL(`/runs/${runs[0]}`, page.url()).href);
      await sees("Write fix.py");
      await fits();

      await page.goto(lee);
      await page.locator(".user", { hasText: "lee" }).waitFor({ state: "attached" });
      await link("Runs").click();
      await shows("td a", runs[3]);
      await link("Spend").click();
      await shows(".breakdown td.name", "coder");
      await shows(".budgets li", /^owner lee /);
    },
  };
}
