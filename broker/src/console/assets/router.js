// Which page the address names. Pages live after the #, so the broker serves one document for all of them.

/** @import { Child } from "./dom.js" */
/** @import { IconName } from "./widgets/icon.js" */

import { connectionPage } from "./pages/connection.js";
import { connectionsPage } from "./pages/connections.js";
import { exchangePage } from "./pages/exchange.js";
import { exchangesPage } from "./pages/exchanges.js";
import { overviewPage } from "./pages/overview.js";
import { permissionsPage } from "./pages/permissions.js";
import { policiesPage } from "./pages/policies.js";
import { queuePage } from "./pages/queue.js";
import { queuesPage } from "./pages/queues.js";
import { usersPage } from "./pages/users.js";
import { virtualHostsPage } from "./pages/virtual-hosts.js";
import { hasRole } from "./session.js";
import { heading } from "./widgets/panel.js";

/**
 * @typedef {object} Section
 * @property {IconName} id the first part of its address
 * @property {string} title
 * @property {string} key what opens it after `g`
 * @property {() => Child[]} page
 * @property {(...names: string[]) => Child[]} [detail] the page of one object, given the rest of the address
 * @property {Parameters<typeof hasRole>[0]} [role]
 */

/** @type {Section[]} */
const SECTIONS = [
  { id: "overview", title: "Overview", key: "o", page: overviewPage },
  { id: "queues", title: "Queues", key: "q", page: queuesPage, detail: queuePage },
  { id: "exchanges", title: "Exchanges", key: "e", page: exchangesPage, detail: exchangePage },
  { id: "connections", title: "Connections", key: "c", page: connectionsPage, detail: connectionPage },
  { id: "policies", title: "Policies", key: "p", page: policiesPage, role: "policymaker" },
  { id: "vhosts", title: "Virtual hosts", key: "v", page: virtualHostsPage, role: "administrator" },
  { id: "users", title: "Users", key: "u", page: usersPage, role: "administrator" },
  { id: "permissions", title: "Permissions", key: "a", page: permissionsPage, role: "administrator" },
];

/** The sections that the user's roles open. */
export function sections() {
  return SECTIONS.filter(({ role }) => !role || hasRole(role));
}

/** @returns {{ section?: Section, content: Child[] }} */
export function route() {
  const [id, ...names] = addressParts();
  const section = sections().find((section) => section.id === (id || "overview"));
  if (section && names.length === 0) return { section, content: section.page() };
  if (section?.detail?.length === names.length) return { section, content: section.detail(...names) };
  return {
    content: [heading({ title: "No such page", note: "The address is wrong, or your role does not open it." })],
  };
}

function addressParts() {
  try {
    return location.hash.split("?")[0].split("/").slice(1).map(decodeURIComponent);
  } catch {
    return [location.hash];
  }
}
