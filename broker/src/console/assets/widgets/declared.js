// What queues and exchanges have in common: their addresses, and how they were declared.

/** @import { Declared, Named } from "../resources.js" */

import { path } from "../api.js";
import { h } from "../dom.js";
import { badge, chips, facts, fieldFacts } from "./panel.js";

/** The API's name for the exchange whose real name is empty. */
export const DEFAULT_EXCHANGE = "amq.default";

/**
 * The path of a queue in the API, and of its page.
 * @param {Named} queue
 */
export function queuePath({ vhost, name }) {
  return path`queues/${vhost}/${name}`;
}

/** @param {Named} exchange */
export function exchangePath({ vhost, name }) {
  return path`exchanges/${vhost}/${name || DEFAULT_EXCHANGE}`;
}

/** @param {Named} queue */
export function queueLink(queue) {
  return h("a", { href: `#/${queuePath(queue)}` }, queue.name);
}

/** @param {Named} exchange */
export function exchangeLink(exchange) {
  return h("a", { href: `#/${exchangePath(exchange)}` }, exchange.name || "(default)");
}

/** @param {Declared} declared */
export function features({ type, durable, auto_delete, exclusive, internal, policy }) {
  return chips([
    badge(type),
    !durable && badge("transient", "warning"),
    auto_delete && badge("auto-delete", "warning"),
    exclusive && badge("exclusive", "info"),
    internal && badge("internal", "info"),
    policy && badge(`policy: ${policy}`, "accent"),
  ]);
}

/** @param {Declared} declared */
export function settings(declared) {
  const fromPolicy = Object.entries(declared.effective_policy_definition ?? {});
  return facts([
    ["Virtual host", declared.vhost],
    ["Type", features(declared)],
    ["Survives a restart", declared.durable && !declared.exclusive ? "Yes" : "No"],
    ...fieldFacts(declared.arguments),
    ...fieldFacts(Object.fromEntries(fromPolicy.map(([name, value]) => [`${name} (policy)`, value]))),
  ]);
}
