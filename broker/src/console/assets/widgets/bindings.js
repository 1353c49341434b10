// The bindings of a queue or an exchange, and making and removing them.

/** @import { Binding, Named } from "../resources.js" */

import { get, path, request } from "../api.js";
import { h } from "../dom.js";
import { parseFields } from "../json.js";
import { button, iconButton } from "./button.js";
import { exchangeLink, exchangePath, queueLink, queuePath } from "./declared.js";
import { askFirst, openDialog } from "./dialog.js";
import { input, row, select, textArea } from "./form.js";
import { wholeList } from "./list.js";
import { nameInput } from "./name-input.js";
import { fieldChips } from "./panel.js";

/** @typedef {Pick<Binding, "vhost" | "source" | "destination" | "destination_type">} Ends */

/** @param {Named} queue */
export function queueBindings(queue) {
  const { vhost, name } = queue;
  const source = () => nameInput("From exchange", "source", () => path`exchanges/${vhost}`);
  return bindingList(
    () => get(`${queuePath(queue)}/bindings`),
    () => bind(source(), ({ source }) => ({ vhost, source, destination: name, destination_type: "queue" })),
  );
}

/** @param {Named} exchange */
export function exchangeBindings(exchange) {
  const { vhost, name } = exchange;

  async function load() {
    /** @type {Binding[][]} */
    const [from, to] = await Promise.all(
      ["source", "destination"].map((end) => get(`${exchangePath(exchange)}/bindings/${end}`)),
    );
    return [...to.filter(({ source }) => source !== name), ...from];
  }
  function add() {
    const kind = select("To", "kind", ["queue", "exchange"]);
    const destination = nameInput(
      "Name",
      "destination",
      () => path`${kind.querySelector("select")?.value ?? ""}s/${vhost}`,
    );
    bind(row(kind, destination), ({ kind, destination }) => {
      return { vhost, source: name, destination, destination_type: kind === "queue" ? "queue" : "exchange" };
    });
  }
  return bindingList(load, add);
}

/**
 * @param {() => Promise<Binding[]>} load
 * @param {() => void} add
 */
function bindingList(load, add) {
  return wholeList({
    noun: "bindings",
    title: "Bindings",
    load,
    actions: [button("Add binding", add)],
    identify: (binding) => [
      binding.source,
      binding.destination_type,
      binding.destination,
      binding.routing_key,
      binding.properties_key,
    ],
    columns: [
      { title: "From", kind: "name", cell: ({ vhost, source }) => exchangeLink({ vhost, name: source }) },
      { title: "Routing key", cell: ({ routing_key }) => h("code", {}, routing_key) },
      { title: "Arguments", cell: (binding) => fieldChips(binding.arguments) },
      { title: "To", kind: "name", cell: destinationOf },
      {
        title: "Actions",
        kind: "buttons",
        cell: (binding) => binding.source && iconButton("remove", "Unbind", () => unbind(binding)),
      },
    ],
  });
}

/** @param {Binding} binding */
function destinationOf({ vhost, destination, destination_type }) {
  const link = (destination_type === "queue" ? queueLink : exchangeLink)({ vhost, name: destination });
  return h("span", {}, link, " ", h("small", {}, destination_type));
}

/** @param {Ends} ends */
function endsPath({ vhost, source, destination, destination_type }) {
  return path`bindings/${vhost}/e/${source}/${destination_type[0]}/${destination}`;
}

/**
 * @param {Node} otherEnd the fields that name it
 * @param {(values: Record<string, string>) => Ends} endsOf
 */
function bind(otherEnd, endsOf) {
  openDialog({
    title: "Add a binding",
    verb: "Bind",
    fields: [
      otherEnd,
      input("Routing key", "key"),
      textArea("Arguments", "arguments", { placeholder: '{"x-match": "all", "region": "eu"}' }),
    ],
    async submit(values) {
      const ends = endsOf(values);
      await request("POST", endsPath(ends), {
        routing_key: values.key,
        arguments: parseFields(values.arguments, "Arguments"),
      });
      return `Bound ${ends.destination} to ${ends.source}.`;
    },
  });
}

/** @param {Binding} binding */
function unbind(binding) {
  askFirst({
    title: `Unbind ${binding.destination} from ${binding.source}?`,
    loss: `Messages that match the key "${binding.routing_key}" will no longer reach it by this binding.`,
    verb: "Unbind",
    async submit() {
      await request("DELETE", endsPath(binding) + path`/${binding.properties_key}`);
      return `Unbound ${binding.destination}.`;
    },
  });
}
