// Short reports of what an action did.

import { h } from "../dom.js";

const SHOWN_MS = 6000;

export const toasts = h("div", { class: "toasts", role: "status" });

/**
 * @param {string} report
 * @param {"good" | "danger"} [tone]
 */
export function toast(report, tone = "good") {
  const note = h("p", { class: tone }, report);
  toasts.append(note);
  setTimeout(() => note.remove(), SHOWN_MS);
}
