// Scenarios for browser.mjs in which a person types at human speed while the cards change.

import assert from "node:assert/strict";

const KEY_EVERY = 150;
/** Longer than any pause that the console takes for the end of a text. */
const HESITATION = 2200;

export function typingScenarios({ page, ask, button, sees, card, armed, stall }) {
  const type = (text) => page.keyboard.type(text, { delay: KEY_EVERY });
  const hesitate = () => page.waitForTimeout(HESITATION);
  const reason = page.getByLabel("Reason for denying");
  const denied = (path) => page.locator(".rows li", { hasText: path }).getByText("Denied").waitFor();

  return {
    // The test holds /1 to /5 first.
    async denials() {
      await armed();
      await type("dwrong server\ndwrong server\n");

      // The next card is slow to load, and then the reply to a denial is slow to come.
      await card("/3");
      const load = await stall(/view=presentation/);
      await type("dwrong server\ndwrong ser");
      await sees("Loading…");
      await load();
      await armed();
      const reply = await stall(/decision/);
      await type("ver\ndwrong server\n");
      await reply();
      await denied("/5");
    },

    // The test holds /5 first.
    async arrivals() {
      await armed();
      // The next call arrives in the middle of its reason.
      await type("dwrong server\ndwrong serve");
      await ask("hold /6");
      await armed();
      await hesitate();
      await type("r\n");
      await denied("/6");

      // The field loses the focus.
      await ask("hold /7");
      await armed();
      await type("dwrong serve");
      await page.locator(".card h2").click();
      await hesitate();
      await type("r");
      await page.locator(".card h2").click();
      await type("\n");
      await denied("/7");

      // A denial fails after the queue has moved on.
      await ask("hold /8 and /9");
      await sees("2 waiting");
      await page.route(/decision/, (route) => route.abort(), { times: 1 });
      await type("dwrong server\n");
      await sees("Your denial was not confirmed.");
      await type("dwrong server\n");
      await card("/8");
      assert.equal(await reason.inputValue(), "wrong server");
      await type("d\n");
      await denied("/8");
    },

    // The test holds /1 to /3 first, and each needs two people.
    async votes() {
      await page.goto(await ask("give a link for kim"));
      await page.locator(".user", { hasText: "kim" }).waitFor();
      await armed();

      // A yes leaves the call open, and the next card fails to load.
      await page.route(/view=presentation/, (route) => route.abort(), { times: 1 });
      await hesitate();
      await type("a\ndwrong ser");
      await sees("Your yes is counted.");
      await sees("This call cannot be shown");
      await type("ver\ndwrong ser");

      await ask("say yes to /3");
      await sees("lee said yes");
      await type("ver\n");
      await sees("You said yes");
      await type("dwrong server\ndwrong ser");

      await ask("hold one that expires");
      await sees("Nobody decided in time.");
      await type("ver\n");
      await sees("Your reason was not sent: wrong server");
    },

    // The test holds /decided, /ended and /next first.
    async interruptions() {
      for (const [path, step] of [["/decided", "decide it elsewhere"], ["/ended", "end its run"]]) {
        await page.getByRole("link", { name: path }).click();
        await card(path);
        await type("dwrong ser");
        await ask(step);
        await page.locator(".outcome").waitFor();
        await type("ve");
        await hesitate();
        await type("r\n");
        await sees("Your reason was not sent: wrong server");
        await card(path);
      }

      await button("Clear finished").click();
      await card("/next");

      // Back and Forward draw the card anew.
      await page.getByRole("link", { name: "Runs" }).click();
      await page.goBack();
      await type("dwrong ser");
      await page.goForward();
      await page.goBack();
      await armed();
      await type("ve");
      await hesitate();
      await type("r\n");
      await denied("/next");
    },

    async strays() {
      await armed();
      await type("a bad idea\n \n\n");
      // Only the want of a pause tells these from shortcuts, so a slow machine must not be given a chance to add one.
      await page.keyboard.type("kr\nja\nno\na\n");
      await type("wrong serve");
      await hesitate();
      await type("r\n");
      await hesitate();
      await type("a \n");
      for (const name of ["Approve once", "Approve for this run"]) {
        await button(name).focus();
        await type(" \n");
      }

      await ask("check that it waits");
      await hesitate();
      await type("a\n");
      await sees("Once, by operator (console)");
    },
  };
}
