// Modal forms, and the question that comes before anything is destroyed.

/** @import { Child } from "../dom.js" */
/** @import { Values } from "./form.js" */

import { h } from "../dom.js";
import { reasonOf } from "../format.js";
import { refresh } from "../polling.js";
import { button } from "./button.js";
import { form } from "./form.js";
import { toast } from "./toast.js";

/**
 * @typedef {object} Dialog
 * @property {string} title
 * @property {string} verb the label of the button that submits it
 * @property {Child[]} fields
 * @property {(values: Values) => Promise<string>} submit gives a report of what was done
 * @property {boolean} [destroys]
 */

/** @param {Dialog} options */
export function openDialog({ title, verb, fields, submit, destroys = false }) {
  const cancel = button("Cancel", () => dialog.close());
  const proceed = h("button", { class: destroys ? "primary danger" : "primary" }, verb);
  /** @type {HTMLDialogElement} */
  const dialog = h(
    "dialog",
    { "aria-label": title, onclose: () => dialog.remove() },
    h("h2", {}, title),
    form(run, fields, [cancel, proceed]),
  );

  /** @param {Values} values */
  async function run(values) {
    try {
      toast(await submit(values));
      dialog.close();
    } catch (error) {
      if (dialog.open) throw error;
      toast(reasonOf(error), "danger");
    } finally {
      refresh();
    }
  }

  document.body.append(dialog);
  dialog.showModal();
}

/**
 * Asks first. The focus starts on Cancel, or in a field if there is one, so a stray Enter destroys nothing.
 * @param {Omit<Dialog, "fields" | "destroys"> & { loss: string, fields?: Child[] }} options
 */
export function askFirst({ loss, fields = [], ...dialog }) {
  openDialog({ ...dialog, fields: [h("p", {}, loss), ...fields], destroys: true });
}
