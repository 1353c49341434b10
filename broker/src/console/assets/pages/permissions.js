// What each user may do in each virtual host.

/** @import { Permission, User } from "../resources.js" */

import { create, get, path, request } from "../api.js";
import { h } from "../dom.js";
import { session } from "../session.js";
import { button, rowButtons } from "../widgets/button.js";
import { askFirst, openDialog } from "../widgets/dialog.js";
import { input, row, select, virtualHostSelect } from "../widgets/form.js";
import { wholeList } from "../widgets/list.js";
import { heading } from "../widgets/panel.js";

export function permissionsPage() {
  const note = "Each pattern is a regular expression for the names of queues and exchanges. An empty one allows none.";
  return [
    heading({ title: "Permissions", note, actions: [button("Grant access", () => edit(), "primary")] }),
    wholeList({
      noun: "permissions",
      /** @returns {Promise<Permission[]>} */
      load: () => get(session.scope ? path`vhosts/${session.scope}/permissions` : "permissions"),
      identify: ({ user, vhost }) => [user, vhost],
      columns: [
        { title: "User", kind: "name", cell: ({ user }) => user },
        { title: "Virtual host", cell: ({ vhost }) => vhost },
        { title: "Configure", cell: ({ configure }) => pattern(configure) },
        { title: "Write", cell: ({ write }) => pattern(write) },
        { title: "Read", cell: ({ read }) => pattern(read) },
        {
          title: "Actions",
          kind: "buttons",
          cell: (grant) =>
            rowButtons(
              titleOf(grant),
              () => edit(grant),
              () => revoke(grant),
            ),
        },
      ],
    }),
  ];
}

/** @param {string} expression */
function pattern(expression) {
  return expression ? h("code", {}, expression) : h("span", { class: "muted" }, "nothing");
}

/** @param {Permission} grant */
function titleOf({ user, vhost }) {
  return `the access of ${user} to ${vhost}`;
}

/** @param {Permission} [grant] */
async function edit(grant) {
  /** @type {User[]} */
  const users = grant ? [] : await get("users");
  openDialog({
    title: grant ? `Edit ${titleOf(grant)}` : "Grant access",
    verb: grant ? "Save" : "Grant",
    fields: [
      !grant &&
        row(
          select(
            "User",
            "user",
            users.map(({ name }) => name),
          ),
          virtualHostSelect(),
        ),
      input("Configure", "configure", { value: grant?.configure ?? ".*" }, "Declare and delete."),
      input("Write", "write", { value: grant?.write ?? ".*" }, "Publish to an exchange; bind a queue."),
      input("Read", "read", { value: grant?.read ?? ".*" }, "Consume, peek and purge; bind from an exchange."),
    ],
    async submit({ configure, write, read, ...chosen }) {
      const { user, vhost } = grant ?? chosen;
      const [resource, body] = [path`permissions/${vhost}/${user}`, { configure, write, read }];
      await (grant ? request("PUT", resource, body) : create(resource, body));
      return `Set the permissions of ${user} in ${vhost}.`;
    },
  });
}

/** @param {Permission} grant */
function revoke(grant) {
  askFirst({
    title: `Delete ${titleOf(grant)}?`,
    loss: "This takes effect at once, on open connections too.",
    verb: "Delete",
    async submit() {
      await request("DELETE", path`permissions/${grant.vhost}/${grant.user}`);
      return `Deleted ${titleOf(grant)}.`;
    },
  });
}
