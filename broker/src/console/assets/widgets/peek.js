// Reading the messages at the head of a queue, which leaves them as they are.

/** @import { Message, Named } from "../resources.js" */

import { request } from "../api.js";
import { h } from "../dom.js";
import { bytes, clock, counted, text } from "../format.js";
import { indent } from "../json.js";
import { queuePath } from "./declared.js";
import { form } from "./form.js";
import { badge, card, chips, facts, fieldFacts, nothing } from "./panel.js";

const MAX_COUNT = 100;
const MAX_BODY_BYTES = 50_000;

/** @param {Named} queue */
export function peekCard(queue) {
  const messages = h("div");
  const count = h("input", {
    type: "number",
    name: "count",
    value: 10,
    min: 1,
    max: MAX_COUNT,
    required: true,
    "aria-label": "Messages to show",
  });

  async function peek() {
    const query = { count: count.valueAsNumber, ackmode: "peek", encoding: "auto", truncate: MAX_BODY_BYTES };
    /** @type {Message[]} */
    const found = await request("POST", `${queuePath(queue)}/get`, query);
    const caption =
      found.length > 0
        ? `The first ${counted(found.length, "message")} at ${clock(Date.now())}.`
        : "No message is ready.";
    messages.replaceChildren(...found.map(messageView), nothing(caption));
  }
  function clear() {
    messages.replaceChildren(nothing("Peek shows the next messages, and leaves them in the queue unchanged."));
  }

  clear();
  return { element: card("Messages", messages, form(peek, [count], [h("button", {}, "Peek")])), clear };
}

/**
 * @param {Message} message
 * @param {number} index
 */
function messageView(message, index) {
  const { headers = {}, ...properties } = message.properties;
  const isBinary = message.payload_encoding === "base64";
  const death = causeOfDeath(headers);
  const summary = h(
    "summary",
    {},
    h("span", { class: "muted" }, `${index + 1}`),
    h("code", {}, text(properties.message_id ?? message.routing_key)),
    h("span", { class: death ? "excerpt danger" : "excerpt" }, (death ?? message.payload).slice(0, 200)),
    chips([
      message.redelivered && badge("redelivered", "warning"),
      isBinary && badge("base64", "info"),
      message.payload_bytes > MAX_BODY_BYTES && badge(`first ${bytes(MAX_BODY_BYTES)} of`, "warning"),
      badge(bytes(message.payload_bytes)),
    ]),
  );
  const envelope = facts([
    ["Exchange", message.exchange || "(default)"],
    ["Routing key", h("code", {}, message.routing_key)],
    ...fieldFacts(properties),
  ]);
  const hasHeaders = Object.keys(headers).length > 0;
  const about = h("div", {}, envelope, hasHeaders && h("h3", {}, "Headers"), hasHeaders && facts(fieldFacts(headers)));
  const body = h("pre", { tabindex: 0 }, isBinary ? message.payload : indent(message.payload));
  return h("details", { class: "message", open: index === 0 }, summary, h("div", {}, about, body));
}

/**
 * Why a consumer parked the message, or why the broker dead-lettered it.
 * @param {Record<string, unknown>} headers
 */
function causeOfDeath(headers) {
  const cause = headers["ackord-error"] ?? headers["x-last-death-reason"] ?? headers["x-first-death-reason"];
  return cause === undefined ? undefined : text(cause);
}
