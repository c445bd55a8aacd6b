// The Spend page, for browser.mjs. The amounts are those of `Books` in tests/e2e/spend_report.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

export function spendScenarios({ page, ask, button, sees }) {
  const total = (exact) => page.locator(`.tile strong [title="${exact}"]`).first().waitFor();
  const choose = (name, label) => page.getByLabel(name).selectOption({ label });
  const texts = async (selector) => (await page.locator(selector).allInnerTexts()).map((text) => text.replace(/\s+/g, " ").trim());

  async function rows(headings) {
    await page.locator(".breakdown thead", { hasText: new RegExp(`^${headings}Spent`) }).waitFor();
    return texts(".breakdown :is(tbody, tfoot) tr");
  }

  return {
    async spend() {
      await page.getByRole("link", { name: "Spend" }).click();
      await total("$0.507021207");
      assert.deepEqual(await texts(".tile"), [
        "Spent $0.51 7 calls $0.25 of it is estimated",
        "On subscriptions $0.0023 at API prices",
        "Tokens in 5K 80% read from a cache",
        "Tokens out 500",
      ]);
      assert.deepEqual(await rows("Model"), [
        "None $0.50 $0.25 – 2 0 – 0",
        "big $0.007 – $0.0023 4 4,000 80% 400",
        "small $0.000001 – – 1 1,000 80% 100",
        "Total $0.51 $0.25 $0.0023 7 5,000 80% 500",
      ]);
      assert.deepEqual(await texts(".budgets li"), [
        "owner kim · daily $1.75 left $0.25 of $2.00 spent",
        "owner lee · daily $1.75 left $0.25 of $2.00 spent",
        "profile ci · monthly $9.75 left $0.25 of $10.00 spent",
      ]);
      const column = await page.locator(".column:has(span)").getAttribute("aria-label");
      assert.match(column, /: \$0\.51, None: \$0\.50, big: \$0\.007, small: \$0\.000001$/);

      await choose("First field", "Label team");
      await rows("Label team");
      await choose("Second field", "Owner");
      assert.match((await rows("Label teamOwner")).join("\n"), /^red kim \$0\.25 .* 5 4,000 .*\nblue lee \$0\.25 .* 2 1,000 /);
      await page.locator('.breakdown [title="$0.254681207"]').waitFor();
      await choose("Period", "Last month");
      await sees("No paid calls in this time");
      await page.goBack();
      await rows("Label teamOwner");

      await page.goto(new URL("/spend?by=model&period=all", page.url()).href);
      await total("$0.507021207");
      await ask("spend more");
      await total("$0.757021207");
      await page.getByRole("cell", { name: "=<img src=x onerror=alert(1)>" }).waitFor();
      const [file] = await Promise.all([page.waitForEvent("download"), button("Download CSV").click()]);
      assert.match(readFileSync(await file.path(), "utf8"), /^small,1,0\.000001207,[^]*^'=<img/m);
      await page.setViewportSize({ width: 375, height: 800 });
      assert.equal(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), true);

      await page.goto(await ask("give a launcher's link"));
      await page.getByRole("link", { name: "Spend" }).click();
      await total("$0.25234");
      assert.deepEqual(await texts(".budgets li"), ["owner lee · daily $1.75 left $0.25 of $2.00 spent"]);
    },
  };
}
