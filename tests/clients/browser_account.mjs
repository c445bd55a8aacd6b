// The account on a run's page. `browser.mjs` runs these.

import assert from "node:assert/strict";

export function accountScenarios({ page, ask, sees }) {
  const step = (text) => page.locator(".step", { hasText: text });
  const badges = (rows) => rows.locator(".badge").allTextContents();
  const total = (text) => page.locator(".total", { hasText: text }).first().textContent();

  return {
    async account() {
      await sees("git status");
      assert.deepEqual(await badges(step("rm -r /")), ["Refused"]);
      assert.deepEqual(await badges(step("The server answered 500")), ["Failed · 500"]);
      assert.deepEqual(await badges(step("staging")), ["Approved", "Approved"]);
      assert.deepEqual(await badges(step(/canary|production/)), ["Under a grant", "Under a grant"]);
      assert.match(await total("api.anthropic.com"), /1 failed5 requests\$0\.40$/);
      assert.match(await total("other.test"), /2 refused/);

      // The starts of the runs have been moved to another day.
      const lefts = await page.locator(".step .head > :nth-child(2)").evaluateAll((all) => all.map((cell) => cell.offsetLeft));
      assert.equal(new Set(lefts).size, 1);
      assert.ok(await page.locator("time.dated").first().evaluate((time) => time.scrollWidth <= time.clientWidth));

      await step("Edit src/auth.py").locator("summary").click();
      assert.equal(await page.locator(".line.removed").textContent(), "check(user)");
      await step("onerror").locator("time").click();
      await page.locator(".part.script .unseen").first().waitFor();
      assert.doesNotMatch((await page.locator("main").textContent()).replaceAll("\n", ""), /[\p{Cc}\p{Cf}]/u);
      assert.equal(await page.locator("main img").count(), 0);
      await page.setViewportSize({ width: 360, height: 740 });
      assert.ok(await page.locator("html").evaluate((html) => html.scrollWidth <= html.clientWidth));

      const child = await ask("run a command and name the child");
      await sees("make later");
      await sees("notes_deploy");
      await ask("make the MCP call");
      await step("notes_deploy").waitFor({ state: "detached" });
      assert.deepEqual(await badges(step("moon")), ["Under a grant"]);
      await page.getByRole("button", { name: "Refused 3" }).click();
      await step("cargo test").waitFor({ state: "detached" });
      await page.reload();
      await sees("2 GET requests to other.test");
      assert.equal(await page.locator(".step").count(), 2);
      await page.getByRole("button", { name: "All", exact: true }).click();
      await step("onerror").getByRole("link", { name: child }).click();
      await page.getByRole("heading", { name: child }).waitFor();
      await sees("The run was stopped by kim");

      await page.getByRole("link", { name: "Audit log", exact: true }).click();
      const rows = (text) => page.locator(".records summary", { hasText: text });
      await rows("rule no-rm").waitFor();
      assert.deepEqual(await badges(rows("rule no-rm")), ["Policy denied"]);
      assert.equal(await rows("Failed · 500").locator(".badge.bad").count(), 1);
      assert.equal(await rows(/Under a grant.*deploy on api\.test\/mcp/).count(), 3);
      assert.equal(await rows(/Approved · 200.*deploy on api\.test\/mcp/).count(), 1);
    },

    async pastRun() {
      await page.locator("td a").first().click();
      assert.deepEqual([await total("gone.txt"), await total("new.txt")], ["Deletedgone.txt", "Addednew.txt"]);
      await sees("It changed 3 files");
    },
  };
}
