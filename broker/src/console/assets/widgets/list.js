// A table with a filter and pages. It holds one page at a time, so it is as quick with 10,000 rows as with 50.

/** @import { Child } from "../dom.js" */
/** @import { Page } from "../resources.js" */
/** @import { Column } from "./table.js" */

import { get, Refusal } from "../api.js";
import { h, update } from "../dom.js";
import { count } from "../format.js";
import { poll } from "../polling.js";
import { iconButton } from "./button.js";
import { nothing } from "./panel.js";
import { table } from "./table.js";

const PAGE_SIZE = 50;

/** @typedef {{ filter: string, page: number, sort: string, reverse: boolean }} View */

/**
 * @template Item
 * @typedef {object} List
 * @property {string} noun what is listed, in the plural
 * @property {string} [title] for a list that is one of several things on its page
 * @property {Column<Item>[]} columns
 * @property {(item: Item) => string[]} identify
 */

/**
 * A list that the broker filters, sorts and pages. The view is kept in the address, so that Back returns to it.
 * @template Item
 * @param {List<Item> & { resource: string }} options
 */
export function pagedList({ resource, ...list }) {
  const [address, saved] = location.hash.split("?");
  const query = new URLSearchParams(saved);
  const view = {
    filter: query.get("name") ?? "",
    page: Number(query.get("page")) || 1,
    sort: query.get("sort") ?? "name",
    reverse: query.get("sort_reverse") === "true",
  };
  const parameters = () => ({
    name: view.filter,
    page: `${view.page}`,
    sort: view.sort,
    sort_reverse: `${view.reverse}`,
  });
  const { element, show } = frame(list, view, () => {
    history.replaceState(null, "", `${address}?${new URLSearchParams(parameters())}`);
    reload();
  });

  /** @returns {Promise<Page<Item>>} */
  async function load() {
    try {
      return await get(resource, { ...parameters(), page_size: `${PAGE_SIZE}` });
    } catch (error) {
      // The API refuses a page past the end, which is where this one is once the list has shrunk.
      if (!(error instanceof Refusal && error.status === 400 && view.page > 1)) throw error;
      view.page = 1;
      return load();
    }
  }
  const reload = poll(async () => show(await load()));
  return element;
}

/**
 * A list that the API gives only whole. It is filtered and paged here.
 * @template Item
 * @param {List<Item> & { load: () => Promise<Item[]>, repeats?: boolean, actions?: Child[] }} options
 */
export function wholeList({ load, repeats = false, actions = [], ...list }) {
  /** @type {Item[]} */
  let all = [];
  const view = { filter: "", page: 1, sort: "", reverse: false };
  const { element, show } = frame(list, view, showPage, actions);

  function showPage() {
    const wanted = view.filter.toLowerCase();
    const matches = all.filter((item) => list.identify(item).some((name) => name.toLowerCase().includes(wanted)));
    const page_count = Math.ceil(matches.length / PAGE_SIZE);
    view.page = Math.max(1, Math.min(view.page, page_count));
    const items = matches.slice((view.page - 1) * PAGE_SIZE, view.page * PAGE_SIZE);
    show({ items, page: view.page, page_count, filtered_count: matches.length, total_count: all.length });
  }
  async function reload() {
    all = await load();
    showPage();
  }
  poll(reload, { repeats });
  return element;
}

/**
 * @template Item
 * @param {List<Item>} list
 * @param {View} view
 * @param {() => void} onChange
 * @param {Child[]} [actions]
 */
function frame({ noun, title, columns, identify }, view, onChange, actions = []) {
  /** @param {Partial<View>} changes */
  function change(changes) {
    Object.assign(view, { page: 1 }, changes);
    onChange();
  }
  /** @type {HTMLInputElement} */
  const filter = h("input", {
    type: "search",
    value: view.filter,
    placeholder: `Filter ${noun}`,
    "aria-label": `Filter ${noun}`,
    oninput: () => change({ filter: filter.value }),
  });
  const pager = h("div", { class: "pager" });
  const rows = h("div");

  /** @param {Page<Item>} page */
  function show({ items, page, page_count, filtered_count, total_count }) {
    const before = (page - 1) * PAGE_SIZE;
    update(
      pager,
      items.length > 0 && `${count(before + 1)}–${count(before + items.length)} of ${count(filtered_count)}`,
      page_count > 1 && iconButton("previous", "Previous page", () => change({ page: page - 1 }), page <= 1),
      page_count > 1 && iconButton("next", "Next page", () => change({ page: page + 1 }), page >= page_count),
    );
    const empty = nothing(total_count > 0 ? `No ${noun} match the filter.` : `There are no ${noun}.`);
    /** @type {(sort: string, reverse: boolean) => void} */
    const choose = (sort, reverse) => change({ sort, reverse });
    update(rows, items.length > 0 ? table(columns, items, identify, { ...view, choose }) : empty);
  }
  const header = h("header", {}, title && h("h2", {}, title), filter, pager, ...actions);
  return { element: h("section", { class: "card", "aria-label": noun }, header, rows), show };
}
