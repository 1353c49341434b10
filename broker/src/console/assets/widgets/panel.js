// The parts that pages are laid out from.

/** @import { Child } from "../dom.js" */
/** @import { Fields } from "../resources.js" */

import { h } from "../dom.js";
import { text } from "../format.js";

/** @typedef {"accent" | "good" | "warning" | "danger" | "info"} Tone */

/** @param {{ title: string, parent?: [id: string, title: string], note?: Child, actions?: Child[] }} options */
export function heading({ title, parent, note, actions = [] }) {
  const titles = h(
    "div",
    {},
    parent && h("a", { href: `#/${parent[0]}` }, parent[1]),
    h("h1", {}, title),
    note && h("div", { class: "muted" }, note),
  );
  return h("header", { class: "heading" }, titles, h("div", { class: "actions" }, ...actions));
}

/**
 * @param {string} title
 * @param {Child} content
 * @param {Child[]} actions
 */
export function card(title, content, ...actions) {
  const header = h("header", {}, h("h2", {}, title), h("div", { class: "actions" }, ...actions));
  return h("section", { class: "card", "aria-label": title }, header, content);
}

/** @param {Child[]} cards */
export function columns(...cards) {
  return h("div", { class: "columns" }, ...cards);
}

/**
 * One large figure.
 * @param {string} label
 * @param {string} value
 * @param {string} [href]
 */
export function tile(label, value, href) {
  return h(href ? "a" : "div", { class: "card tile", href }, h("span", {}, label), h("strong", {}, value));
}

/**
 * @param {string} label
 * @param {Tone} [tone]
 */
export function badge(label, tone) {
  return h("span", { class: `badge ${tone ?? ""}` }, label);
}

/** @param {Child[]} items */
export function chips(items) {
  return h("span", { class: "chips" }, ...items);
}

/**
 * Labels beside their values. A label with no value is left out.
 * @param {[label: string, value: Child][]} entries
 */
export function facts(entries) {
  const rows = entries.map(([label, value]) => value && h("div", {}, h("dt", {}, label), h("dd", {}, value)));
  return h("dl", { class: "facts" }, ...rows);
}

/**
 * Arguments, headers or properties, as entries for `facts`.
 * @param {Fields} [fields]
 * @returns {[string, Child][]}
 */
export function fieldFacts(fields = {}) {
  return Object.entries(fields).map(([name, value]) => [name, h("code", {}, text(value))]);
}

/**
 * Arguments, small enough for a table's cell.
 * @param {Fields} fields
 */
export function fieldChips(fields) {
  return chips(Object.entries(fields).map(([name, value]) => badge(`${name}: ${text(value)}`)));
}

/** @param {string} explanation */
export function nothing(explanation) {
  return h("p", { class: "nothing" }, explanation);
}
