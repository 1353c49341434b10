// The logo, and line icons on a grid of 20 by 20.

import { h, svg } from "../dom.js";

const OUTLINES = {
  overview: "M2 10h3.5L8 4l4 12 2.5-6H18",
  queues: "M3 5v10M7 5v10M11 5v10M14.5 7l3 3-3 3",
  exchanges: "M2 10h5l4-5h6M7 10l4 5h6M15 3l2 2-2 2M15 13l2 2-2 2",
  connections: "M7 2.5V6M13 2.5V6M5 6h10v3a5 5 0 0 1-10 0zM10 14v4",
  policies: "M3 6h8M15 6h2M3 14h2M9 14h8M11 6a2 2 0 1 0 4 0 2 2 0 1 0-4 0M5 14a2 2 0 1 0 4 0 2 2 0 1 0-4 0",
  vhosts: "M10 2.5l7 3.5v8l-7 3.5L3 14V6zM3 6l7 3.5L17 6M10 9.5v8",
  users: "M7 6a3 3 0 1 0 6 0 3 3 0 1 0-6 0M4 17c0-6.5 12-6.5 12 0",
  permissions: "M4.5 9h11v8h-11zM7 9V6a3 3 0 0 1 6 0v3M10 12v2",
  theme: "M16.5 12A7 7 0 1 1 8 3.5a6.3 6.3 0 0 0 8.5 8.5z",
  leave: "M8 3.5H4v13h4M8.5 10H17M14 7l3 3-3 3",
  edit: "M3.5 16.5l1-4 9-9 3 3-9 9zM11.5 5.5l3 3",
  remove: "M3.5 6h13M8 6V3.5h4V6M5.5 6l.5 10.5h8L14.5 6M8.5 9v4.5M11.5 9v4.5",
  previous: "M12 5l-5 5 5 5",
  next: "M8 5l5 5-5 5",
};

/** @typedef {keyof typeof OUTLINES} IconName */

/** @param {IconName} name */
export function icon(name) {
  return svg("svg", { class: "icon", viewBox: "0 0 20 20", "aria-hidden": "true" }, svg("path", { d: OUTLINES[name] }));
}

export function brand() {
  return h("div", { class: "brand" }, h("img", { src: "console/logo.svg", alt: "", width: 28, height: 28 }), "Ackord");
}
