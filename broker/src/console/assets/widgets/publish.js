// Publishing one message by hand.

/** @import { Named } from "../resources.js" */

import { request } from "../api.js";
import { parseFields } from "../json.js";
import { exchangePath } from "./declared.js";
import { openDialog } from "./dialog.js";
import { checkbox, input, row, textArea } from "./form.js";

/**
 * @param {Named} exchange
 * @param {string} [queue] fixes the routing key, for the default exchange
 */
export function publish(exchange, queue) {
  openDialog({
    title: `Publish to ${queue ?? exchange.name}`,
    verb: "Publish",
    fields: [
      queue === undefined && input("Routing key", "key"),
      textArea("Body", "body", { rows: 7 }),
      textArea("Headers", "headers", { rows: 2, placeholder: '{"region": "eu"}' }),
      // Consumers deduplicate by this ID, and park a message that has none.
      input("Message ID", "message_id", { value: randomId() }),
      row(
        input("Content type", "content_type", { placeholder: "application/json" }),
        input("Type", "type", { placeholder: "order.placed" }),
      ),
      textArea("Other properties", "properties", { rows: 1, placeholder: '{"correlation_id": "42", "priority": 5}' }),
      checkbox("Persistent", "persistent", true),
    ],
    async submit({ key, body, headers, properties, persistent, ...named }) {
      const { routed } = await request("POST", `${exchangePath(exchange)}/publish`, {
        routing_key: queue ?? key,
        payload: body,
        payload_encoding: "string",
        properties: {
          ...Object.fromEntries(Object.entries(named).filter(([, value]) => value)),
          delivery_mode: persistent ? 2 : 1,
          headers: parseFields(headers, "Headers"),
          ...parseFields(properties, "Other properties"),
        },
      });
      if (!routed) throw new Error("No queue received the message.");
      return "Published 1 message.";
    },
  });
}

/** `crypto.randomUUID` is missing from pages served over plain HTTP. */
function randomId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}
