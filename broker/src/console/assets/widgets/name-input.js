// A field for the name of a queue or an exchange. It suggests a few matches, however many there are.

/** @import { Named, Page } from "../resources.js" */

import { get } from "../api.js";
import { h, update } from "../dom.js";
import { input } from "./form.js";

/**
 * @param {string} label
 * @param {string} name
 * @param {() => string} collection the path that lists the candidates
 */
export function nameInput(label, name, collection, value = "") {
  const suggestions = h("datalist", { id: `${name}-suggestions` });

  /** @param {{ target: HTMLInputElement }} event */
  async function suggest({ target }) {
    const typed = target.value;
    // A name can be typed without suggestions, and submitting it reports any fault.
    /** @type {Page<Named> | undefined} */
    const page = await get(collection(), { page: "1", page_size: "20", name: typed }).catch(() => undefined);
    if (page && typed === target.value) {
      update(suggestions, ...page.items.map((item) => item.name && h("option", { value: item.name })));
    }
  }

  const field = input(label, name, { value, required: true, list: suggestions.id, onfocus: suggest, oninput: suggest });
  field.append(suggestions);
  return field;
}
