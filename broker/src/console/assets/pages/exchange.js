// One exchange: its settings and bindings, and where it would send a message.

/** @import { Named } from "../resources.js" */

import { get, request } from "../api.js";
import { h, update } from "../dom.js";
import { poll } from "../polling.js";
import { exchangeBindings } from "../widgets/bindings.js";
import { button } from "../widgets/button.js";
import { DEFAULT_EXCHANGE, exchangePath, settings } from "../widgets/declared.js";
import { askFirst } from "../widgets/dialog.js";
import { card, columns, heading, nothing } from "../widgets/panel.js";
import { publish } from "../widgets/publish.js";
import { routeTester } from "../widgets/route-tester.js";

/**
 * @param {string} vhost
 * @param {string} name
 */
export function exchangePage(vhost, name) {
  const exchange = { vhost, name };
  const isDefault = name === DEFAULT_EXCHANGE;
  const declaration = h("div");
  poll(async () => update(declaration, settings(await get(exchangePath(exchange)))));

  const actions = [
    button("Publish", () => publish(exchange), "primary"),
    !name.startsWith("amq.") && button("Delete", () => remove(exchange), "danger"),
  ];
  return [
    heading({ title: isDefault ? "The default exchange" : name, parent: ["exchanges", "Exchanges"], actions }),
    columns(routeTester(exchange), card("Settings", declaration)),
    isDefault ? card("Bindings", nothing("Every queue is bound here by its own name.")) : exchangeBindings(exchange),
  ];
}

/** @param {Named} exchange */
function remove(exchange) {
  askFirst({
    title: `Delete ${exchange.name}?`,
    loss: `This exchange of ${exchange.vhost} is deleted with its bindings, and publishing to it will fail.`,
    verb: "Delete",
    async submit() {
      await request("DELETE", exchangePath(exchange));
      location.hash = "#/exchanges";
      return `Deleted the exchange ${exchange.name}.`;
    },
  });
}
