// Policies: settings for every queue or exchange whose name matches a pattern.

/** @import { Policy } from "../resources.js" */

import { create, get, path, request } from "../api.js";
import { h } from "../dom.js";
import { parseFields } from "../json.js";
import { scoped } from "../session.js";
import { button, rowButtons } from "../widgets/button.js";
import { askFirst, openDialog } from "../widgets/dialog.js";
import { input, row, select, textArea, virtualHostSelect } from "../widgets/form.js";
import { wholeList } from "../widgets/list.js";
import { fieldChips, heading } from "../widgets/panel.js";

const TARGETS = ["queues", "quorum_queues", "classic_queues", "exchanges", "all"];
const KEYS =
  "message-ttl, expires, max-length, max-length-bytes, overflow, delivery-limit, dead-letter-exchange, " +
  "dead-letter-routing-key, alternate-exchange";

export function policiesPage() {
  const note = "Of the policies that match a queue or an exchange, the one with the highest priority applies.";
  return [
    heading({ title: "Policies", note, actions: [button("New policy", () => edit(), "primary")] }),
    wholeList({
      noun: "policies",
      /** @returns {Promise<Policy[]>} */
      load: () => get(scoped("policies")),
      identify: ({ vhost, name }) => [vhost, name],
      columns: [
        { title: "Name", kind: "name", cell: ({ name }) => name },
        { title: "Virtual host", cell: ({ vhost }) => vhost },
        { title: "Pattern", cell: ({ pattern }) => h("code", {}, pattern) },
        { title: "Applies to", cell: (policy) => policy["apply-to"] },
        { title: "Definition", cell: ({ definition }) => fieldChips(definition) },
        { title: "Priority", kind: "number", cell: ({ priority }) => `${priority}` },
        {
          title: "Actions",
          kind: "buttons",
          cell: (policy) =>
            rowButtons(
              policy.name,
              () => edit(policy),
              () => remove(policy),
            ),
        },
      ],
    }),
  ];
}

/** @param {Policy} [policy] */
function edit(policy) {
  const example = '{"max-length": 100000, "overflow": "reject-publish"}';
  const definition = policy && JSON.stringify(policy.definition, null, 2);
  const target = policy?.["apply-to"] ?? TARGETS[0];
  openDialog({
    title: policy ? `Edit ${policy.name}` : "New policy",
    verb: "Apply",
    fields: [
      !policy && row(input("Name", "name", { required: true }), virtualHostSelect()),
      input("Pattern", "pattern", { required: true, value: policy?.pattern, placeholder: "^orders\\." }),
      row(
        select("Applies to", "target", [...new Set([...TARGETS, target])], target),
        input("Priority", "priority", { type: "number", required: true, value: policy?.priority ?? 0 }),
      ),
      textArea("Definition", "definition", { rows: 5, required: true, placeholder: example }, definition),
      h("small", {}, `Keys: ${KEYS}.`),
      h(
        "p",
        { class: "notice warning" },
        "It applies at once. A limit or an expiry can drop messages that are queued now.",
      ),
    ],
    async submit({ pattern, target, priority, definition, ...chosen }) {
      const { vhost, name } = policy ?? chosen;
      const resource = path`policies/${vhost}/${name}`;
      const body = {
        pattern,
        "apply-to": target,
        priority: Number(priority),
        definition: parseFields(definition, "The definition"),
      };
      await (policy ? request("PUT", resource, body) : create(resource, body));
      return `Applied the policy ${name}.`;
    },
  });
}

/** @param {Policy} policy */
function remove({ vhost, name }) {
  askFirst({
    title: `Delete ${name}?`,
    loss: `What it matches in ${vhost} loses its settings, and takes those of the next policy that matches, if any.`,
    verb: "Delete",
    async submit() {
      await request("DELETE", path`policies/${vhost}/${name}`);
      return `Deleted the policy ${name}.`;
    },
  });
}
