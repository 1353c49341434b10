// A line chart over time. The legend gives the present values, or those under the pointer.

/** @import { Tone } from "./panel.js" */

import { h, svg, update } from "../dom.js";
import { clock, compact } from "../format.js";
import { card } from "./panel.js";

/** @typedef {{ time: number, value: number }} Point */
/** @typedef {{ label: string, tone: Tone, now: number, points: Point[] }} Series its points are oldest first */

/** The side of the square that lines are drawn in. The page stretches it to fit. */
const SIDE = 1000;
const STEPS = 4;
const MIN_SPAN_MS = 60_000;

/**
 * @param {string} title
 * @param {(value: number) => string} format
 */
export function chart(title, format) {
  /** @type {Series[]} */
  let shown = [];
  /** @type {number | undefined} how far across the plot the pointer is, from 0 to 1 */
  let pointer;
  const legend = h("div", { class: "legend" });
  const scale = h("div", { class: "scale", "aria-hidden": "true" });
  const times = h("div", { class: "times", "aria-hidden": "true" });
  const readAt = h("span", { class: "muted" });
  const plot = svg("svg", {
    viewBox: `0 0 ${SIDE} ${SIDE}`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
    onpointermove(/** @type {PointerEvent} */ event) {
      const box = plot.getBoundingClientRect();
      pointer = (event.clientX - box.left) / box.width;
      show(shown);
    },
    onpointerleave() {
      pointer = undefined;
      show(shown);
    },
  });

  /** @param {Series[]} series */
  function show(series) {
    shown = series;
    const all = series.flatMap(({ points }) => points);
    const end = all.length > 0 ? Math.max(...all.map(({ time }) => time)) : Date.now();
    const span = Math.max(MIN_SPAN_MS, ...all.map(({ time }) => end - time));
    const step = roundStep(Math.max(0, ...all.map(({ value }) => value)) / STEPS);
    const timeAt = (/** @type {number} */ fraction) => end - span * (1 - fraction);
    const x = (/** @type {Point} */ { time }) => Math.round(SIDE * (1 - (end - time) / span));
    const y = (/** @type {Point} */ { value }) => Math.round(SIDE * (1 - value / (step * STEPS)));
    const marked = pointer === undefined ? undefined : nearest(all, timeAt(pointer));
    const levels = Array.from({ length: STEPS + 1 }, (_, level) => level);

    update(scale, ...levels.map((level) => h("span", {}, compact(level * step))));
    update(times, ...[0, 0.5, 1].map((fraction) => h("span", {}, clock(timeAt(fraction)))));
    update(readAt, marked && clock(marked.time));
    update(
      legend,
      ...series.map((one) => reading(one, format((marked && nearest(one.points, marked.time))?.value ?? one.now))),
    );
    update(
      plot,
      svg("path", { class: "grid", d: levels.map((level) => `M0 ${(SIDE * level) / STEPS}H${SIDE}`).join("") }),
      ...series.map((one) => curve(one, x, y)).reverse(),
      marked && svg("path", { class: "cursor", d: `M${x(marked)} 0V${SIDE}` }),
    );
  }

  show([]);
  return { element: card(title, h("div", { class: "chart" }, legend, scale, plot, times), readAt), show };
}

/**
 * @param {Series} series
 * @param {string} value
 */
function reading({ label, tone }, value) {
  return h("div", { class: tone }, h("span", {}, label), h("strong", {}, value));
}

/**
 * @param {Series} series
 * @param {(point: Point) => number} x
 * @param {(point: Point) => number} y
 */
function curve({ tone, points }, x, y) {
  if (points.length === 0) return undefined;
  const line = `M${points.map((point) => `${x(point)} ${y(point)}`).join("L")}`;
  const newest = points[points.length - 1];
  const dot = svg("path", { class: "dot", d: `M${x(newest)} ${y(newest)}h0` });
  const area = svg("path", { class: "area", d: `${line}V${SIDE}H${x(points[0])}z` });
  return svg("g", { class: tone }, area, svg("path", { class: "line", d: line }), dot);
}

/**
 * @param {Point[]} points
 * @param {number} time
 * @returns {Point | undefined}
 */
function nearest(points, time) {
  return points.toSorted((one, other) => Math.abs(one.time - time) - Math.abs(other.time - time))[0];
}

/**
 * The smallest round whole number that is at least `least`.
 * @param {number} least
 */
function roundStep(least) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return (
    [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8].map((n) => n * unit).find((n) => n >= least && Number.isInteger(n)) ?? 10 * unit
  );
}
