// The list of connections.

/** @import { Connection } from "../resources.js" */
/** @import { Column } from "../widgets/table.js" */

import { path } from "../api.js";
import { h } from "../dom.js";
import { count, duration, text } from "../format.js";
import { session } from "../session.js";
import { pagedList } from "../widgets/list.js";
import { badge, chips, heading } from "../widgets/panel.js";

/** @type {Column<Connection>[]} */
const columns = [
  { title: "Name", kind: "name", sort: "name", cell: ({ name }) => connectionLink(name) },
  { title: "Client", cell: ({ client_properties: client }) => text(client?.connection_name ?? client?.product ?? "") },
  { title: "User", sort: "user", cell: ({ user }) => user },
  { title: "Virtual host", sort: "vhost", cell: ({ vhost }) => vhost },
  { title: "State", sort: "state", cell: connectionState },
  { title: "Channels", kind: "number", sort: "channels", cell: ({ channels }) => count(channels) },
  { title: "Open for", kind: "number", cell: ({ connected_at }) => duration(Date.now() - connected_at) },
];

export function connectionsPage() {
  const resource = session.scope ? path`vhosts/${session.scope}/connections` : "connections";
  return [
    heading({ title: "Connections" }),
    pagedList({ noun: "connections", resource, columns, identify: ({ name }) => [name] }),
  ];
}

/** @param {string} name */
export function connectionLink(name) {
  return h("a", { href: path`#/connections/${name}` }, name);
}

/** @param {Connection} connection */
export function connectionState({ state, ssl }) {
  return chips([badge(state, state === "running" ? "good" : "warning"), ssl && badge("TLS", "info")]);
}
