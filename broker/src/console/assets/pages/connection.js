// One connection: who it is, its channels, and closing it.

/** @import { Channel, Connection } from "../resources.js" */
/** @import { Column } from "../widgets/table.js" */

import { get, path, request } from "../api.js";
import { h, update } from "../dom.js";
import { count, moment } from "../format.js";
import { poll } from "../polling.js";
import { button } from "../widgets/button.js";
import { askFirst } from "../widgets/dialog.js";
import { wholeList } from "../widgets/list.js";
import { badge, card, chips, columns, facts, fieldFacts, heading } from "../widgets/panel.js";
import { connectionState } from "./connections.js";

/** @type {Column<Channel>[]} */
const channelColumns = [
  { title: "Channel", kind: "name", cell: ({ number }) => `${number}` },
  {
    title: "Mode",
    cell: ({ confirm, transactional }) => chips([confirm && badge("confirms"), transactional && badge("transactions")]),
  },
  { title: "Consumers", kind: "number", cell: (channel) => count(channel.consumer_count) },
  { title: "Prefetch", kind: "number", cell: (channel) => count(channel.prefetch_count) },
  { title: "Unacked", kind: "number", cell: (channel) => count(channel.messages_unacknowledged) },
  { title: "Unconfirmed", kind: "number", cell: (channel) => count(channel.messages_unconfirmed) },
];

/** @param {Connection} connection */
function clientFacts({ client_properties: { capabilities, ...properties } = {} }) {
  const offered = Object.entries(capabilities ?? {}).flatMap(([name, value]) => (value === true ? badge(name) : []));
  return facts([...fieldFacts(properties), ["capabilities", offered.length > 0 && chips(offered)]]);
}

/** @param {string} name */
export function connectionPage(name) {
  const resource = path`connections/${name}`;
  const details = h("div");
  const client = h("div");

  poll(async () => {
    /** @type {Connection} */
    const connection = await get(resource);
    update(client, clientFacts(connection));
    update(
      details,
      facts([
        ["State", connectionState(connection)],
        ["User", connection.user],
        ["Virtual host", connection.vhost],
        ["Opened", moment(connection.connected_at)],
        ["Heartbeat", connection.timeout ? `${connection.timeout} s` : "Off"],
      ]),
    );
  });

  function close() {
    askFirst({
      title: `Close ${name}?`,
      loss: "Its unacked messages go back to their queues, and its exclusive queues are deleted.",
      verb: "Close connection",
      async submit() {
        await request("DELETE", resource);
        location.hash = "#/connections";
        return `Closed ${name}.`;
      },
    });
  }

  return [
    heading({ title: name, parent: ["connections", "Connections"], actions: [button("Close", close, "danger")] }),
    columns(card("Connection", details), card("Client", client)),
    wholeList({
      noun: "channels",
      title: "Channels",
      load: () => get(`${resource}/channels`),
      repeats: true,
      columns: channelColumns,
      identify: ({ number }) => [`${number}`],
    }),
  ];
}
