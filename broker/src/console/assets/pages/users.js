// Users and their roles.

/** @import { Permission, User } from "../resources.js" */

import { create, get, path, request } from "../api.js";
import { h } from "../dom.js";
import { session } from "../session.js";
import { button, rowButtons } from "../widgets/button.js";
import { askFirst, openDialog } from "../widgets/dialog.js";
import { checkbox, input } from "../widgets/form.js";
import { wholeList } from "../widgets/list.js";
import { badge, chips, heading } from "../widgets/panel.js";

const ROLES = {
  management: "sees its own virtual hosts and connections",
  policymaker: "also manages their policies",
  monitoring: "sees all virtual hosts and connections",
  administrator: "may do everything",
};

export function usersPage() {
  /** @type {Map<string, Permission[]>} */
  let grants = new Map();

  /** @returns {Promise<User[]>} */
  async function load() {
    /** @type {[User[], Permission[]]} */
    const [users, permissions] = await Promise.all([get("users"), get("permissions")]);
    grants = Map.groupBy(permissions, ({ user }) => user);
    return users;
  }

  const note = "A user without a role can use AMQP only.";
  return [
    heading({ title: "Users", note, actions: [button("New user", () => edit(), "primary")] }),
    wholeList({
      noun: "users",
      load,
      identify: ({ name }) => [name],
      columns: [
        { title: "Name", kind: "name", cell: ({ name }) => name },
        { title: "Roles", cell: ({ tags }) => chips(tags.map((tag) => badge(tag, "accent"))) },
        {
          title: "Virtual hosts",
          cell: ({ name }) =>
            chips(grants.get(name)?.map(({ vhost }) => badge(vhost)) ?? [badge("no access", "warning")]),
        },
        {
          title: "Actions",
          kind: "buttons",
          cell: (user) =>
            rowButtons(
              user.name,
              () => edit(user),
              () => remove(user),
            ),
        },
      ],
    }),
  ];
}

/** @param {User} [user] */
function edit(user) {
  const roles = Object.entries(ROLES).map(([role, powers]) => checkbox(role, role, user?.tags.includes(role), powers));
  const secret = { type: "password", autocomplete: "new-password", required: !user };
  openDialog({
    title: user ? `Edit ${user.name}` : "New user",
    verb: user ? "Save" : "Create",
    fields: [
      !user && input("Name", "name", { required: true }),
      input("Password", "password", secret, user && "Leave it blank to keep the present one."),
      input("Password again", "repeated", secret),
      h("fieldset", {}, h("legend", {}, "Roles"), ...roles),
    ],
    async submit({ name, password, repeated, ...ticked }) {
      if (password !== repeated) throw new Error("The two passwords differ.");
      const otherTags = user?.tags.filter((tag) => !Object.hasOwn(ROLES, tag)) ?? [];
      const body = {
        tags: [...Object.keys(ticked), ...otherTags].join(","),
        ...(user && !password ? await presentHash(user) : { password }),
      };
      await (user ? request("PUT", path`users/${user.name}`, body) : create(path`users/${name}`, body));
      return user ? `Saved ${user.name}.` : `Created the user ${name}. It needs permissions to use a virtual host.`;
    },
  });
}

/**
 * The API clears a password that is left out, so keeping one means sending its hash back.
 * @param {User} user
 */
async function presentHash({ name }) {
  const { password_hash, hashing_algorithm } = await get(path`users/${name}`);
  return { password_hash, hashing_algorithm };
}

/** @param {User} user */
function remove({ name }) {
  const warning = name === session.user.name ? " This is you: you will be logged out." : "";
  askFirst({
    title: `Delete ${name}?`,
    loss: `The user is deleted with its permissions, and its connections are closed.${warning}`,
    verb: "Delete",
    async submit() {
      await request("DELETE", path`users/${name}`);
      return `Deleted the user ${name}.`;
    },
  });
}
