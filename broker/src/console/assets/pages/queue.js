// One queue: its traffic, messages, consumers and bindings, and what can be done to it.

/** @import { Consumer, Named, Queue } from "../resources.js" */
/** @import { Column } from "../widgets/table.js" */

import { get, path, request } from "../api.js";
import { h, update } from "../dom.js";
import { count, counted } from "../format.js";
import { poll } from "../polling.js";
import { queueBindings } from "../widgets/bindings.js";
import { button } from "../widgets/button.js";
import { queuePath, settings } from "../widgets/declared.js";
import { askFirst, openDialog } from "../widgets/dialog.js";
import { input } from "../widgets/form.js";
import { nameInput } from "../widgets/name-input.js";
import { badge, card, chips, columns, heading, nothing } from "../widgets/panel.js";
import { peekCard } from "../widgets/peek.js";
import { publish } from "../widgets/publish.js";
import { table } from "../widgets/table.js";
import { trafficCharts } from "../widgets/traffic.js";
import { connectionLink } from "./connections.js";

/** @type {Column<Consumer>[]} */
const consumerColumns = [
  { title: "Tag", kind: "name", cell: (consumer) => h("code", {}, consumer.consumer_tag) },
  {
    title: "Connection",
    cell: ({ channel_details: { connection_name } }) => connection_name && connectionLink(connection_name),
  },
  { title: "State", cell: consumerState },
  {
    title: "Prefetch",
    kind: "number",
    cell: ({ prefetch_count }) => (prefetch_count ? count(prefetch_count) : "unlimited"),
  },
];

/**
 * @param {string} vhost
 * @param {string} name
 */
export function queuePage(vhost, name) {
  const queue = { vhost, name };
  const charts = trafficCharts();
  const peeked = peekCard(queue);
  const consumers = h("div", { class: "capped" });
  const declaration = h("div");

  poll(async () => {
    /** @type {Queue} */
    const state = await get(queuePath(queue));
    charts.show(state, state.message_stats);
    update(declaration, settings(state));
    update(consumers, consumerTable(state.consumer_details));
  });

  const actions = [
    button("Publish", () => publish({ vhost, name: "" }, name), "primary"),
    button("Move", () => move(queue, peeked.clear)),
    button("Purge", () => purge(queue, peeked.clear), "danger"),
    button("Delete", () => remove(queue), "danger"),
  ];
  return [
    heading({ title: name, parent: ["queues", "Queues"], actions }),
    charts.element,
    peeked.element,
    columns(card("Consumers", consumers), card("Settings", declaration)),
    queueBindings(queue),
  ];
}

/** @param {Consumer[]} [consumers] */
function consumerTable(consumers = []) {
  if (consumers.length === 0) return nothing("Nothing consumes from this queue.");
  return table(consumerColumns, consumers, ({ consumer_tag, channel_details }) => [consumer_tag, channel_details]);
}

/** @param {Consumer} consumer */
function consumerState({ active, ack_required, exclusive }) {
  return chips([
    active ? badge("active", "good") : badge("waiting"),
    !ack_required && badge("auto-ack", "warning"),
    exclusive && badge("exclusive", "info"),
  ]);
}

/**
 * @param {Named} queue
 * @param {() => void} onMoved
 */
function move(queue, onMoved) {
  const subscription = queue.name.match(/^(.+)\.dead$/s)?.[1];
  openDialog({
    title: `Move messages from ${queue.name}`,
    verb: "Move",
    fields: [
      h(
        "p",
        {},
        "Ready messages go oldest first, unchanged. Each leaves this queue only once it is safe in the other.",
      ),
      nameInput("To queue", "destination", () => path`queues/${queue.vhost}`, subscription),
      input("How many", "count", { type: "number", min: 1, placeholder: "All" }),
    ],
    async submit({ destination, count }) {
      const order = { destination, count: count ? Number(count) : undefined };
      const { moved, reason } = await request("POST", `${queuePath(queue)}/move`, order);
      onMoved();
      const report = `Moved ${counted(moved, "message")} to ${destination}.`;
      if (reason) throw new Error(`${report} The rest stay here: ${reason}`);
      return report;
    },
  });
}

/**
 * @param {Named} queue
 * @param {() => void} onPurged
 */
async function purge(queue, onPurged) {
  /** @type {Queue} */
  const { messages_ready } = await get(queuePath(queue));
  askFirst({
    title: `Purge ${queue.name}?`,
    loss: `Every ready message in this queue of ${queue.vhost} is deleted for good: ${count(messages_ready)} at present. Unacked messages stay.`,
    verb: "Purge",
    async submit() {
      await request("DELETE", `${queuePath(queue)}/contents`);
      onPurged();
      return `Purged ${queue.name}.`;
    },
  });
}

/** @param {Named} queue */
async function remove(queue) {
  /** @type {Queue} */
  const { messages, consumers } = await get(queuePath(queue));
  askFirst({
    title: `Delete ${queue.name}?`,
    loss: `This queue of ${queue.vhost} is deleted for good, with its bindings. It has ${counted(messages, "message")} and ${counted(consumers, "consumer")}.`,
    verb: "Delete",
    async submit() {
      await request("DELETE", queuePath(queue));
      location.hash = "#/queues";
      return `Deleted the queue ${queue.name}.`;
    },
  });
}
