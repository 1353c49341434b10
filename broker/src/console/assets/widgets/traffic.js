// The charts of message rates and of depth, for the whole broker or for one queue.

/** @import { Depths, Details, Statistics } from "../resources.js" */
/** @import { Point, Series } from "./chart.js" */

import { count, perSecond } from "../format.js";
import { chart } from "./chart.js";
import { columns } from "./panel.js";

const WINDOW_SECONDS = 600;

/** The query that asks the API for its history. */
export const HISTORY = {
  lengths_age: `${WINDOW_SECONDS}`,
  lengths_incr: "5",
  msg_rates_age: `${WINDOW_SECONDS}`,
  msg_rates_incr: "5",
};

/** Where the broker keeps no history of a figure, its line grows from when the page was opened. */
export function trafficCharts() {
  const rates = chart("Message rates", perSecond);
  const depth = chart("Queued messages", count);
  /** @type {Map<string, Point[]>} */
  const seen = new Map();

  /**
   * @param {string} label
   * @param {Series["tone"]} tone
   * @param {Point[] | undefined} history
   * @returns {Series}
   */
  function series(label, tone, history, value = 0) {
    const time = Date.now();
    const recent = seen.get(label)?.filter((point) => point.time > time - WINDOW_SECONDS * 1000) ?? [];
    const points = history?.length ? history : [...recent, { time, value }];
    seen.set(label, points);
    return { label, tone, now: value, points };
  }

  /**
   * @param {Depths} depths
   * @param {Statistics} [statistics]
   */
  function show(depths, statistics = {}) {
    /** @type {(label: string, tone: Series["tone"], details?: Details) => Series} */
    const counter = (label, tone, details) => series(label, tone, slopes(samples(details)), details?.rate);
    rates.show([
      counter("Published", "accent", statistics.publish_details),
      counter("Delivered", "info", statistics.deliver_get_details),
      counter("Acked", "good", statistics.ack_details),
      counter("Redelivered", "danger", statistics.redeliver_details),
    ]);
    depth.show([
      series("Ready", "accent", samples(depths.messages_ready_details), depths.messages_ready),
      series("Unacked", "warning", samples(depths.messages_unacknowledged_details), depths.messages_unacknowledged),
    ]);
  }
  return { element: columns(rates.element, depth.element), show };
}

/** @param {Details} [details] */
function samples(details) {
  return details?.samples?.map(({ sample, timestamp }) => ({ time: timestamp, value: sample })).reverse();
}

/**
 * Turns running totals into rates.
 * @param {Point[]} [totals]
 */
function slopes(totals) {
  return totals?.slice(1).map(({ time, value }, before) => ({
    time,
    value: Math.max(0, (1000 * (value - totals[before].value)) / Math.max(1, time - totals[before].time)),
  }));
}
