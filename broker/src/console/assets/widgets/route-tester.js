// "Where would this key go?" The broker's own router answers, and nothing is published.

/** @import { Named } from "../resources.js" */

import { request } from "../api.js";
import { h, update } from "../dom.js";
import { count, counted } from "../format.js";
import { parseFields } from "../json.js";
import { exchangeLink, exchangePath, queueLink } from "./declared.js";
import { form, input } from "./form.js";
import { card, chips } from "./panel.js";

const MAX_SHOWN = 100;

/** @param {Named} exchange */
export function routeTester(exchange) {
  const { vhost } = exchange;
  const verdict = h("div", { role: "status" });

  /** @param {Record<string, string>} values */
  async function test({ key, headers }) {
    update(verdict);
    const message = { routing_key: key, headers: parseFields(headers, "Headers") };
    /** @type {{ queues: string[], exchanges: string[] }} */
    const { queues, exchanges } = await request("POST", `${exchangePath(exchange)}/route`, message);
    const others = exchanges.filter((name) => name && name !== exchange.name);
    update(
      verdict,
      h(
        "div",
        { class: `notice verdict ${queues.length > 0 ? "good" : "warning"}` },
        h(
          "strong",
          {},
          queues.length > 0 ? `It would reach ${counted(queues.length, "queue")}` : "It would reach no queue",
        ),
        chips(some(queues, queueLink)),
        others.length > 0 && chips(["by way of", ...some(others, exchangeLink)]),
      ),
    );
  }

  /**
   * @param {string[]} names
   * @param {(named: Named) => Node} link
   */
  function some(names, link) {
    const links = names
      .toSorted()
      .slice(0, MAX_SHOWN)
      .map((name) => link({ vhost, name }));
    return [...links, names.length > MAX_SHOWN && `and ${count(names.length - MAX_SHOWN)} more`];
  }

  const fields = [
    input("Routing key", "key", { placeholder: "order.placed.eu" }),
    input("Headers", "headers", { placeholder: '{"region": "eu"}' }),
  ];
  return card(
    "Where would this key go?",
    h("div", { class: "tester" }, form(test, fields, [h("button", {}, "Test")]), verdict),
  );
}
