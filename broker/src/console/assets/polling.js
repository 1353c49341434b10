// Keeps the open page current. A hidden tab asks for nothing, and a slow broker is never asked twice at once.

import { h, update } from "./dom.js";
import { reasonOf } from "./format.js";

const INTERVAL_MS = 5000;

/** @type {Task[]} */
let tasks = [];

/** Says why the page is out of date, for as long as it is. */
export const staleness = h("div", { role: "alert" });

class Task {
  failure = "";
  isRunning = false;
  isDue = false;

  /**
   * @param {() => Promise<unknown>} load
   * @param {boolean} repeats
   */
  constructor(load, repeats) {
    this.load = load;
    this.repeats = repeats;
  }

  async run() {
    this.isDue = true;
    if (this.isRunning) return;
    this.isRunning = true;
    while (this.isDue) {
      this.isDue = false;
      this.failure = await this.load().then(() => "", reasonOf);
    }
    this.isRunning = false;
    const failure = tasks.find((task) => task.failure)?.failure;
    update(staleness, failure && h("p", { class: "notice danger" }, `This page could not be updated. ${failure}`));
  }
}

/**
 * Runs `load` now, after each change made in the console, and at intervals, until the page is left.
 * @param {() => Promise<unknown>} load
 * @param {{ repeats?: boolean }} [options] `repeats: false` leaves the intervals out, for large and quiet lists
 * @returns {() => void} runs it at once
 */
export function poll(load, { repeats = true } = {}) {
  const task = new Task(load, repeats);
  tasks.push(task);
  task.run();
  return () => task.run();
}

export function refresh() {
  for (const task of tasks) task.run();
}

export function stopPolling() {
  tasks = [];
  update(staleness);
}

function tick() {
  if (document.hidden) return;
  for (const task of tasks) if ((task.repeats || task.failure) && !task.isRunning) task.run();
}

setInterval(tick, INTERVAL_MS);
document.addEventListener("visibilitychange", tick);
