// A table of objects.

/** @import { Child } from "../dom.js" */

import { h } from "../dom.js";

/**
 * @template Item
 * @typedef {object} Column
 * @property {string} title
 * @property {(item: Item) => Child} cell
 * @property {"name" | "number" | "buttons"} [kind]
 * @property {string} [sort] the API's sort key
 */

/** @typedef {{ sort: string, reverse: boolean, choose: (sort: string, reverse: boolean) => void }} Order */

/**
 * @template Item
 * @param {Column<Item>[]} columns
 * @param {Item[]} items
 * @param {(item: Item) => unknown[]} identify what tells one item from the others
 * @param {Order} [order]
 */
export function table(columns, items, identify, order) {
  const head = h("tr", {}, ...columns.map((column) => columnHead(column, order)));
  const rows = items.map((item) =>
    h("tr", { "data-key": JSON.stringify(identify(item)) }, ...columns.map((column) => cell(column, item))),
  );
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, head), h("tbody", {}, ...rows)));
}

/**
 * @template Item
 * @param {Column<Item>} column
 * @param {Item} item
 */
function cell(column, item) {
  const content = column.cell(item);
  const isZero = column.kind === "number" && (content === "0" || content === "0/s");
  return h("td", { class: isZero ? "number muted" : column.kind }, content);
}

/**
 * @template Item
 * @param {Column<Item>} column
 * @param {Order} [order]
 */
function columnHead({ title, kind, sort }, order) {
  if (kind === "buttons") return h("th", { "aria-label": title });
  if (!order || !sort) return h("th", { class: kind }, title);
  const isSorted = order.sort === sort;
  // Of a figure, the largest are wanted first.
  const onclick = () => order.choose(sort, isSorted ? !order.reverse : kind === "number");
  const direction = isSorted && (order.reverse ? "descending" : "ascending");
  return h("th", { class: kind, "aria-sort": direction }, h("button", { type: "button", onclick }, title));
}
