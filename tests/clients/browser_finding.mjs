// The scenarios of `browser.mjs` in which a person looks for runs and records.

import assert from "node:assert/strict";

export function findingScenarios({ page, ask, button, sees, stall }) {
  const link = (name) => page.getByRole("link", { name, exact: true });
  const field = (name) => page.locator(".filters").getByLabel(name, { exact: true });
  const has = (selector, count) =>
    page.waitForFunction(([all, wanted]) => document.querySelectorAll(all).length === wanted, [selector, count]);
  const runs = async (...ids) => {
    const shown = (wanted) => [...document.querySelectorAll("td a")].map((one) => one.textContent).join() === wanted;
    await page.waitForFunction(shown, ids.join());
  };

  return {
    async finding() {
      await link("Runs").click();
      await sees("Runs 1 to 100");
      await page.getByLabel("Filter the runs").fill("old_77");
      await runs("old_77");
      await link("Clear filters").click();
      await link("Next ›").click();
      await sees("Runs 101 to 200");
      await link("old_420").scrollIntoViewIfNeeded();
      const place = await page.evaluate(() => scrollY);
      await link("old_420").click();
      await page.getByRole("heading", { name: "old_420" }).waitFor();
      await page.goBack();
      await sees("Runs 101 to 200");
      await page.waitForFunction((wanted) => wanted > 0 && scrollY === wanted, place);

      await button("team=search").click();
      await runs("old_600", "old_500", "old_400", "old_300", "old_200", "old_100");
      await field("Project").fill("/srv/shop");
      await field("Order").selectOption("Oldest");
      await runs("old_300", "old_600");
      await page.reload();
      await runs("old_300", "old_600");
      const query = Object.fromEntries(new URL(page.url()).searchParams);
      assert.deepEqual(query, { label: "team=search", project: "/srv/shop", sort: "oldest" });

      await link("Audit log").click();
      await field("Host").fill("rare.test");
      await field("Verdict").selectOption("Deny");
      await has(".records details", 26);
      await page.getByText("https://rare.test/880", { exact: false }).last().click();
      await page.locator(".records [open]").getByRole("link", { name: "old_2" }).click();
      await page.getByRole("heading", { name: "old_2" }).waitFor();
      await page.goBack();
      await page.locator(".records [open]", { hasText: "rare.test/880" }).waitFor();
      assert.deepEqual([await field("Host").inputValue(), await field("Verdict").inputValue()], ["rare.test", "deny"]);

      await field("Host").fill("odd.test");
      await sees("Records 22,999 to 22,801");
      await link("Older ›").click();
      await link("Older ›").and(page.locator("[href*='22601']")).click();
      await sees("Records 22,599 to 22,401");
      await link("‹ Newer").click();
      await sees("Records 22,799 to 22,601");
      await field("Until").fill("2020-01-01T00:00:20Z");
      await has(".records details", 5);
      await field("Until").fill("soon");
      await sees("expected a time such as");
    },

    async damaged() {
      await link("Audit log").click();
      await has(".records details", 100);
      assert.equal(await page.locator(".records .badge", { hasText: "Damaged" }).count(), 5);
      await button("Verify").click();
      await sees("The log is not intact: record 20 was changed.");
      await link("Show record 20").click();
      await page.locator(".records .named[open] dd", { hasText: '"flags":7' }).waitFor();
      assert.equal(await page.locator(".records details").count(), 23);
    },

    async stale() {
      const notice = page.locator(".stale.stopped");
      // A server that says nothing is no better than one that fails.
      await link("Audit log").click();
      await field("Host").fill("other.test");
      await sees("No record matches");
      const release = await stall(/v1\/audit/);
      await ask("be refused");
      await notice.getByText("Tollgate is slow to answer.").waitFor();
      release();
      await sees("https://other.test/news");
      await notice.waitFor({ state: "hidden" });

      const fail = (route) => route.fulfill({ status: 503, json: { code: "unavailable", message: "the store failed" } });
      await page.route(/v1\/approvals/, fail);
      await page.reload();
      await notice.getByText("The store failed.").waitFor();
      await page.unroute(/v1\/approvals/);
      await notice.waitFor({ state: "hidden" });

      for (const [name, shown, path] of [["Tools", "h3", /v1\/tools/], ["Runs", "td a", /v1\/runs/]]) {
        await link(name).click();
        await page.locator(shown).first().waitFor();
        if (name === "Tools") assert.deepEqual(await page.locator("mark.word").allTextContents(), ["a", "any", " Then mail it."]);
        await page.route(path, fail);
        await notice.getByText("This page stopped updating at").waitFor();
        await page.unroute(path);
        await notice.waitFor({ state: "hidden" });
      }
    },
  };
}
