// The list of exchanges.

/** @import { Declared } from "../resources.js" */
/** @import { Column } from "../widgets/table.js" */

import { create } from "../api.js";
import { parseFields } from "../json.js";
import { scoped } from "../session.js";
import { button } from "../widgets/button.js";
import { exchangeLink, exchangePath, features } from "../widgets/declared.js";
import { openDialog } from "../widgets/dialog.js";
import { checkbox, input, row, select, textArea, virtualHostSelect } from "../widgets/form.js";
import { pagedList } from "../widgets/list.js";
import { fieldChips, heading } from "../widgets/panel.js";

/** @type {Column<Declared>[]} */
const columns = [
  { title: "Name", kind: "name", sort: "name", cell: exchangeLink },
  { title: "Virtual host", sort: "vhost", cell: (exchange) => exchange.vhost },
  { title: "Type", sort: "type", cell: features },
  { title: "Arguments", cell: (exchange) => fieldChips(exchange.arguments) },
];

export function exchangesPage() {
  return [
    heading({ title: "Exchanges", actions: [button("New exchange", declare, "primary")] }),
    pagedList({
      noun: "exchanges",
      resource: scoped("exchanges"),
      columns,
      identify: ({ vhost, name }) => [vhost, name],
    }),
  ];
}

function declare() {
  openDialog({
    title: "New exchange",
    verb: "Create",
    fields: [
      input("Name", "name", { required: true }),
      row(virtualHostSelect(), select("Type", "type", ["topic", "direct", "fanout", "headers"])),
      textArea("Arguments", "arguments", { placeholder: '{"alternate-exchange": "unrouted"}' }),
      checkbox("Durable", "durable", true, "survives a restart"),
      checkbox("Internal", "internal", false, "takes messages only from other exchanges"),
    ],
    async submit({ vhost, name, type, durable, internal, ...values }) {
      await create(exchangePath({ vhost, name }), {
        type,
        durable: Boolean(durable),
        internal: Boolean(internal),
        arguments: parseFields(values.arguments, "Arguments"),
      });
      location.hash = `#/${exchangePath({ vhost, name })}`;
      return `Created the exchange ${name}.`;
    },
  });
}
