// Forms and their fields.

/** @import { Attributes, Child } from "../dom.js" */

import { h, update } from "../dom.js";
import { reasonOf } from "../format.js";
import { session } from "../session.js";

/** @typedef {Record<string, string>} Values what was entered, by field name; an unticked box is absent */

const VERBATIM = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

/**
 * A form that runs one submission at a time, and shows a failure without losing what was typed.
 * @param {(values: Values) => Promise<unknown>} submit
 * @param {Child[]} fields
 * @param {Child[]} buttons
 */
export function form(submit, fields, buttons) {
  const failure = h("div", { role: "alert" });
  const element = h("form", { onsubmit }, ...fields, failure, h("div", { class: "actions" }, ...buttons));

  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    update(failure);
    try {
      await submit(Object.fromEntries([...new FormData(element)].map(([name, value]) => [name, String(value)])));
    } catch (error) {
      update(failure, h("p", { class: "notice danger" }, reasonOf(error)));
    }
    element.ariaBusy = null;
  }
  return element;
}

/**
 * @param {string} label
 * @param {string} name
 * @param {Attributes} [attributes]
 * @param {string} [hint]
 */
export function input(label, name, attributes = {}, hint = "") {
  return labelled(label, h("input", { name, ...VERBATIM, ...attributes }), hint);
}

/**
 * @param {string} label
 * @param {string} name
 * @param {Attributes} [attributes]
 * @param {string} [value]
 */
export function textArea(label, name, attributes = {}, value = "") {
  return labelled(label, h("textarea", { name, rows: 3, ...VERBATIM, ...attributes }, value));
}

/**
 * @param {string} label
 * @param {string} name
 * @param {string[]} choices
 * @param {string} [chosen]
 */
export function select(label, name, choices, chosen) {
  const options = choices.map((value) => h("option", { value, selected: value === chosen }, value));
  return labelled(label, h("select", { name, required: true }, ...options));
}

export function virtualHostSelect() {
  return select("Virtual host", "vhost", session.virtualHosts, session.scope);
}

/**
 * @param {string} label
 * @param {string} name
 */
export function checkbox(label, name, checked = false, hint = "") {
  const box = h("input", { type: "checkbox", name, checked });
  return h("label", { class: "check" }, box, label, hint && h("small", {}, hint));
}

/** @param {Child[]} fields */
export function row(...fields) {
  return h("div", { class: "fields" }, ...fields);
}

let fieldCount = 0;

/**
 * @param {string} label
 * @param {HTMLElement} control
 */
export function labelled(label, control, hint = "") {
  control.id = `field-${++fieldCount}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  const note = hint && h("small", { id: `${control.id}-hint` }, hint);
  return h("div", { class: "field" }, h("label", { for: control.id }, label), control, note);
}
