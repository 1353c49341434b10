// The broker at a glance: alarms, totals, rates, depth, and the queues that hold the most.

/** @import { BrokerNode, Overview, Page, Queue } from "../resources.js" */

import { get } from "../api.js";
import { h, update } from "../dom.js";
import { bytes, count, duration } from "../format.js";
import { poll } from "../polling.js";
import { hasRole } from "../session.js";
import { button } from "../widgets/button.js";
import { exportDefinitions, importDefinitions } from "../widgets/definitions.js";
import { card, heading, nothing, tile } from "../widgets/panel.js";
import { table } from "../widgets/table.js";
import { HISTORY, trafficCharts } from "../widgets/traffic.js";
import { queueColumns } from "./queues.js";

const DEEPEST = { page: "1", page_size: "6", sort: "messages", sort_reverse: "true" };

export function overviewPage() {
  const node = h("span", {}, "All virtual hosts");
  const alarms = h("div", { role: "alert" });
  const totals = h("div", { class: "tiles" });
  const charts = trafficCharts();
  const deepest = h("div");

  poll(async () => {
    /** @type {[Overview, Page<Queue>, BrokerNode[]]} */
    const [overview, { items }, nodes] = await Promise.all([
      get("overview", HISTORY),
      get("queues", DEEPEST),
      hasRole("monitoring") ? get("nodes") : [],
    ]);
    update(alarms, ...(overview.alarms ?? []).map(alarm));
    update(totals, ...tiles(overview), ...nodes.flatMap(resourceTiles));
    update(
      node,
      ["All virtual hosts", ...nodes.map(({ name, uptime }) => `${name} · up ${duration(uptime)}`)].join(" · "),
    );
    charts.show(overview.queue_totals, overview.message_stats);
    update(
      deepest,
      items.length > 0
        ? table(queueColumns, items, ({ vhost, name }) => [vhost, name])
        : nothing("There are no queues."),
    );
  });

  const actions = hasRole("administrator")
    ? [button("Import definitions", importDefinitions), button("Export definitions", exportDefinitions)]
    : [];
  return [
    heading({ title: "Overview", note: node, actions }),
    alarms,
    totals,
    charts.element,
    card("Deepest queues", deepest, h("a", { href: "#/queues?sort=messages&sort_reverse=true" }, "All queues")),
  ];
}

/** @param {string} resource */
function alarm(resource) {
  return h("p", { class: "notice danger" }, `Publishers are blocked: the broker is short of ${resource}.`);
}

/** @param {Overview} overview */
function tiles({ object_totals, queue_totals }) {
  return [
    tile("Messages", count(queue_totals.messages)),
    tile("Queues", count(object_totals.queues), "#/queues"),
    tile("Consumers", count(object_totals.consumers)),
    tile("Connections", count(object_totals.connections), "#/connections"),
  ];
}

/** @param {BrokerNode} node */
function resourceTiles(node) {
  return [tile(`Buffers, of ${bytes(node.mem_limit)}`, bytes(node.mem_used)), tile("Disk free", bytes(node.disk_free))];
}
