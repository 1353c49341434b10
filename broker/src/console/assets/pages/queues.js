// The list of queues.

/** @import { Queue } from "../resources.js" */
/** @import { Column } from "../widgets/table.js" */

import { create } from "../api.js";
import { count, rate } from "../format.js";
import { parseFields } from "../json.js";
import { scoped } from "../session.js";
import { button } from "../widgets/button.js";
import { features, queueLink, queuePath } from "../widgets/declared.js";
import { openDialog } from "../widgets/dialog.js";
import { checkbox, input, row, select, textArea, virtualHostSelect } from "../widgets/form.js";
import { pagedList } from "../widgets/list.js";
import { heading } from "../widgets/panel.js";

/** @type {Column<Queue>[]} */
export const queueColumns = [
  { title: "Name", kind: "name", sort: "name", cell: queueLink },
  { title: "Virtual host", sort: "vhost", cell: (queue) => queue.vhost },
  { title: "Type", sort: "type", cell: features },
  countColumn("Ready", "messages_ready"),
  countColumn("Unacked", "messages_unacknowledged"),
  countColumn("Total", "messages"),
  countColumn("Consumers", "consumers"),
  rateColumn("Published", "publish"),
  rateColumn("Acked", "ack"),
];

export function queuesPage() {
  return [
    heading({ title: "Queues", actions: [button("New queue", declare, "primary")] }),
    pagedList({
      noun: "queues",
      resource: scoped("queues"),
      columns: queueColumns,
      identify: ({ vhost, name }) => [vhost, name],
    }),
  ];
}

/**
 * @param {string} title
 * @param {"messages" | "messages_ready" | "messages_unacknowledged" | "consumers"} figure
 * @returns {Column<Queue>}
 */
function countColumn(title, figure) {
  return { title, kind: "number", sort: figure, cell: (queue) => count(queue[figure]) };
}

/**
 * @param {string} title
 * @param {string} counter
 * @returns {Column<Queue>}
 */
function rateColumn(title, counter) {
  const sort = `message_stats.${counter}_details.rate`;
  return { title, kind: "number", sort, cell: (queue) => rate(queue.message_stats?.[`${counter}_details`]) };
}

function declare() {
  openDialog({
    title: "New queue",
    verb: "Create",
    fields: [
      input("Name", "name", { required: true }),
      row(virtualHostSelect(), select("Type", "type", ["quorum", "classic"])),
      textArea("Arguments", "arguments", { placeholder: '{"x-message-ttl": 60000, "x-dead-letter-exchange": "dead"}' }),
      checkbox("Durable", "durable", true, "survives a restart"),
    ],
    async submit({ vhost, name, type, durable, ...values }) {
      const fields = { "x-queue-type": type, ...parseFields(values.arguments, "Arguments") };
      await create(queuePath({ vhost, name }), { durable: Boolean(durable), arguments: fields });
      location.hash = `#/${queuePath({ vhost, name })}`;
      return `Created the queue ${name}.`;
    },
  });
}
