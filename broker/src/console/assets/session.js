// Who is logged in, and which virtual host they have chosen to look at.

/** @import { User, VirtualHost } from "./resources.js" */

import { get, path } from "./api.js";

const SCOPE = "ackord-virtual-host";

export const session = {
  user: /** @type {User} */ ({ name: "", tags: [] }),
  virtualHosts: /** @type {string[]} */ ([]),
  /** A virtual host, or "" for all of them. */
  scope: "",
};

export async function loadSession() {
  /** @type {[User, VirtualHost[]]} */
  const [user, hosts] = await Promise.all([get("whoami"), get("vhosts")]);
  const virtualHosts = hosts.map(({ name }) => name).sort();
  const scope = virtualHosts.find((name) => name === sessionStorage.getItem(SCOPE)) ?? "";
  Object.assign(session, { user, virtualHosts, scope });
  dispatchEvent(new Event("sessionchange"));
}

/** @param {string} scope */
export function chooseScope(scope) {
  sessionStorage.setItem(SCOPE, scope);
  session.scope = scope;
}

/**
 * The path of a collection, within the chosen virtual host if there is one.
 * @param {string} collection
 */
export function scoped(collection) {
  return session.scope ? collection + path`/${session.scope}` : collection;
}

/**
 * Decides only what is offered: the broker checks each request itself.
 * @param {"policymaker" | "monitoring" | "administrator"} role
 */
export function hasRole(role) {
  return session.user.tags.some((tag) => tag === role || tag === "administrator");
}
