// Virtual hosts and their limits.

/** @import { Limits, VirtualHost } from "../resources.js" */

import { create, get, path, request } from "../api.js";
import { count, counted } from "../format.js";
import { loadSession } from "../session.js";
import { button, rowButtons } from "../widgets/button.js";
import { askFirst, openDialog } from "../widgets/dialog.js";
import { input, row } from "../widgets/form.js";
import { wholeList } from "../widgets/list.js";
import { fieldChips, heading } from "../widgets/panel.js";

/** @typedef {VirtualHost & { limits: Limits["value"] }} Host */

const LIMITS = { "max-connections": "Most connections", "max-queues": "Most queues" };

export function virtualHostsPage() {
  const note = "Each has its own queues, exchanges, policies and permissions.";
  return [
    heading({ title: "Virtual hosts", note, actions: [button("New virtual host", () => edit(), "primary")] }),
    wholeList({
      noun: "virtual hosts",
      load,
      repeats: true,
      identify: ({ name }) => [name],
      columns: [
        { title: "Name", kind: "name", cell: ({ name }) => name },
        { title: "Description", cell: ({ description }) => description },
        { title: "Limits", cell: ({ limits }) => fieldChips(limits) },
        { title: "Ready", kind: "number", cell: (host) => count(host.messages_ready) },
        { title: "Unacked", kind: "number", cell: (host) => count(host.messages_unacknowledged) },
        {
          title: "Actions",
          kind: "buttons",
          cell: (host) =>
            rowButtons(
              host.name,
              () => edit(host),
              () => remove(host),
            ),
        },
      ],
    }),
  ];
}

/** @returns {Promise<Host[]>} */
async function load() {
  /** @type {[VirtualHost[], Limits[]]} */
  const [hosts, limits] = await Promise.all([get("vhosts"), get("vhost-limits")]);
  const limitsOf = new Map(limits.map(({ vhost, value }) => [vhost, value]));
  return hosts.map((host) => ({ ...host, limits: limitsOf.get(host.name) ?? {} }));
}

/** @param {Host} [host] */
function edit(host) {
  const limitFields = Object.entries(LIMITS).map(([limit, label]) =>
    input(label, limit, { type: "number", min: -1, placeholder: "No limit", value: host?.limits[limit] }),
  );
  openDialog({
    title: host ? `Edit ${host.name}` : "New virtual host",
    verb: host ? "Save" : "Create",
    fields: [
      !host && input("Name", "name", { required: true }),
      input("Description", "description", { value: host?.description }),
      row(...limitFields),
    ],
    async submit({ description, ...values }) {
      const name = host?.name ?? values.name;
      const [resource, body] = [path`vhosts/${name}`, { description, tags: host?.tags }];
      await (host ? request("PUT", resource, body) : create(resource, body));
      for (const limit of Object.keys(LIMITS)) {
        if (values[limit]) await request("PUT", path`vhost-limits/${name}/${limit}`, { value: Number(values[limit]) });
        else if (host?.limits[limit] !== undefined) await request("DELETE", path`vhost-limits/${name}/${limit}`);
      }
      await loadSession();
      return host ? `Saved ${name}.` : `Created the virtual host ${name}.`;
    },
  });
}

/** @param {Host} host */
function remove({ name, messages }) {
  askFirst({
    title: `Delete ${name}?`,
    loss: `All its queues, exchanges, policies and permissions are deleted for good, with ${counted(messages, "message")}. Its connections are closed.`,
    verb: "Delete",
    fields: [input("Type its name to go on", "typed", { required: true })],
    async submit({ typed }) {
      if (typed !== name) throw new Error(`That is not the name ${name}.`);
      await request("DELETE", path`vhosts/${name}`);
      await loadSession();
      return `Deleted the virtual host ${name}.`;
    },
  });
}
