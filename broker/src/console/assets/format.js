// Figures and values as the console writes them.

/** @import { Details } from "./resources.js" */

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const TENTHS = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });

export const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 2 }).format;
export const clock = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" }).format;
export const moment = new Intl.DateTimeFormat("en", { dateStyle: "medium", timeStyle: "long", hourCycle: "h23" })
  .format;

export function count(number = 0) {
  return WHOLE.format(number);
}

/**
 * @param {number | undefined} number
 * @param {string} noun
 */
export function counted(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

/** @param {number} number */
export function perSecond(number) {
  return `${(number < 100 ? TENTHS : WHOLE).format(number)}/s`;
}

/** @param {Details | undefined} details */
export function rate(details) {
  return perSecond(details?.rate ?? 0);
}

/** @param {number} size */
export function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 4);
  return `${TENTHS.format(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} milliseconds */
export function duration(milliseconds) {
  const minutes = Math.floor(milliseconds / 60_000);
  const hours = Math.floor(minutes / 60);
  if (minutes < 1) return `${Math.max(0, Math.floor(milliseconds / 1000))} s`;
  if (hours < 1) return `${minutes} min`;
  return hours < 24 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
}

/**
 * A header's or an argument's value.
 * @param {unknown} value
 */
export function text(value) {
  return typeof value === "string" ? value : JSON.stringify(value);
}

/** @param {unknown} error */
export function reasonOf(error) {
  return error instanceof Error ? error.message : String(error);
}
