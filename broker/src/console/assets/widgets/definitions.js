// Saving the broker's definitions to a file, and loading such a file.

import { get, request } from "../api.js";
import { h } from "../dom.js";
import { parseFields } from "../json.js";
import { loadSession } from "../session.js";
import { askFirst } from "./dialog.js";
import { labelled } from "./form.js";

export async function exportDefinitions() {
  const file = new Blob([JSON.stringify(await get("definitions"), null, 2)], { type: "application/json" });
  const href = URL.createObjectURL(file);
  h("a", { href, download: "definitions.json" }).click();
  URL.revokeObjectURL(href);
}

export function importDefinitions() {
  const picker = h("input", { type: "file", accept: ".json", required: true });
  askFirst({
    title: "Import definitions?",
    loss: "Users, permissions and policies in the file replace those of the same name, passwords included.",
    verb: "Import",
    fields: [labelled("File", picker, "An export from Ackord or from RabbitMQ.")],
    async submit() {
      const [file] = picker.files ?? [];
      await request("POST", "definitions", parseFields(await file.text(), file.name));
      await loadSession();
      return `Imported ${file.name}.`;
    },
  });
}
