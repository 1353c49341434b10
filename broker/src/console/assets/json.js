// JSON that keeps its digits. AMQP has 64-bit integers, such as order IDs, which a JavaScript number would round.

/** @import { Fields } from "./resources.js" */

const exact = /** @type {JSON & { rawJSON(text: string): unknown }} */ (JSON);
const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[^\s"{}[\],:]+|\S/g;
const MAX_INDENT = 32;

/** @param {string} text */
export function parse(text) {
  /** @type {(key: string, value: unknown, context?: { source: string }) => unknown} */
  const revive = (_, value, context) =>
    context && Number.isInteger(value) && !Number.isSafeInteger(value) ? exact.rawJSON(context.source) : value;
  return JSON.parse(text, revive);
}

/**
 * The JSON object that a user typed into a field. A blank field is an empty object.
 * @param {string} text
 * @param {string} label
 * @returns {Fields}
 */
export function parseFields(text, label) {
  const trimmed = text.trim() || "{}";
  if (!trimmed.startsWith("{")) throw new Error(`${label} must be a JSON object, such as {"name": "value"}.`);
  try {
    return parse(trimmed);
  } catch (cause) {
    throw new Error(`${label} must be valid JSON. ${cause}`, { cause });
  }
}

/**
 * Lays JSON out on lines, changing only the space between its tokens. Other text is returned as it is.
 * @param {string} text
 */
export function indent(text) {
  try {
    JSON.parse(text);
  } catch {
    return text;
  }
  let depth = 0;
  /** @param {number} step */
  const newLine = (step) => {
    depth += step;
    return `\n${"  ".repeat(Math.min(depth, MAX_INDENT))}`;
  };
  const pieces = [...text.matchAll(TOKEN)].map(([token]) => {
    if (token === "{" || token === "[") return token + newLine(1);
    if (token === "}" || token === "]") return newLine(-1) + token;
    if (token === ",") return token + newLine(0);
    return token === ":" ? ": " : token;
  });
  return pieces.join("");
}
