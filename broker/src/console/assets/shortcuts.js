// Keys that work on every page: `/` goes to the filter, and `g` and then a letter opens a section.

import { sections } from "./router.js";

export function listenForShortcuts() {
  let previous = "";
  addEventListener("keydown", (event) => {
    const isTyping = event.target instanceof Element && event.target.closest("input, textarea, select, dialog");
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
    const section = previous === "g" && sections().find(({ key }) => key === event.key);
    previous = event.key;
    if (section) location.hash = `#/${section.id}`;
    const filter = document.querySelector("input[type=search]");
    if (event.key === "/" && filter instanceof HTMLInputElement) {
      event.preventDefault();
      filter.focus();
      filter.select();
    }
  });
}
