// Buttons. An action that fails says why.

/** @import { IconName } from "./icon.js" */

import { h } from "../dom.js";
import { reasonOf } from "../format.js";
import { icon } from "./icon.js";
import { toast } from "./toast.js";

/**
 * @param {string} label
 * @param {() => unknown} action
 * @param {"primary" | "danger"} [look]
 */
export function button(label, action, look) {
  return h("button", { type: "button", class: look, onclick: () => attempt(action) }, label);
}

/**
 * @param {IconName} name
 * @param {string} label
 * @param {() => unknown} action
 */
export function iconButton(name, label, action, disabled = false) {
  const onclick = () => attempt(action);
  return h(
    "button",
    { type: "button", class: "bare", "aria-label": label, title: label, disabled, onclick },
    icon(name),
  );
}

/**
 * The buttons at the end of a table's row.
 * @param {string} name
 * @param {() => unknown} edit
 * @param {() => unknown} remove
 */
export function rowButtons(name, edit, remove) {
  return h("span", {}, iconButton("edit", `Edit ${name}`, edit), iconButton("remove", `Delete ${name}`, remove));
}

/** @param {() => unknown} action */
async function attempt(action) {
  try {
    await action();
  } catch (error) {
    toast(reasonOf(error), "danger");
  }
}
