// Requests to the management API. The token goes in a header, never a cookie, so no other site can make use of it.

import { parse } from "./json.js";

const TOKEN = "ackord-token";
const READ_TIMEOUT_MS = 30_000;

/** The broker's answer to a request that it did not carry out. */
export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} reason
   */
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

/**
 * A template tag that escapes each name put into a path.
 * @param {TemplateStringsArray} literals
 * @param {string[]} names
 */
export function path(literals, ...names) {
  return String.raw(literals, ...names.map(encodeURIComponent));
}

/**
 * @param {"GET" | "PUT" | "POST" | "DELETE"} method
 * @param {string} resource a path under /api/
 * @param {unknown} [body]
 * @returns {Promise<any>}
 */
export async function request(method, resource, body) {
  // A browser resolves these even when they are escaped, and the request would reach some other object.
  if (/\/\.\.?(\/|\?|$)/.test(resource)) throw new Error('A browser cannot address the names "." and "..".');
  const token = localStorage.getItem(TOKEN);
  const response = await fetch(`api/${resource}`, {
    method,
    headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) },
    body: JSON.stringify(body),
    credentials: "omit",
    signal: method === "GET" ? AbortSignal.timeout(READ_TIMEOUT_MS) : null,
  }).catch((cause) => {
    const doubt = method === "GET" ? "" : " The request may or may not have taken effect.";
    throw new Error(`The broker does not answer.${doubt}`, { cause });
  });
  const text = await response.text();
  const answer = text && response.headers.get("Content-Type")?.includes("json") ? parse(text) : undefined;
  if (response.ok) return answer;
  if (token && answer?.reason === "Not_Authorized") forgetToken();
  throw new Refusal(response.status, answer?.reason || text || response.statusText);
}

/**
 * @param {string} resource
 * @param {Record<string, string>} [query]
 */
export function get(resource, query) {
  return request("GET", query ? `${resource}?${new URLSearchParams(query)}` : resource);
}

/**
 * A PUT that does not replace what is there, as a plain one would.
 * @param {string} resource
 * @param {unknown} body
 */
export async function create(resource, body) {
  try {
    await get(resource);
  } catch (error) {
    if (error instanceof Refusal && error.status === 404) return request("PUT", resource, body);
    throw error;
  }
  throw new Error("That exists already.");
}

export function hasToken() {
  return localStorage.getItem(TOKEN) !== null;
}

/**
 * @param {string} username
 * @param {string} password
 */
export async function logIn(username, password) {
  const { token } = await request("POST", "login", { username, password });
  localStorage.setItem(TOKEN, token);
}

export function logOut() {
  return request("DELETE", "login").finally(forgetToken);
}

/** Loading the page afresh shows the login form, and leaves nothing of the last user's in memory. */
export function forgetToken() {
  localStorage.removeItem(TOKEN);
  location.reload();
}

addEventListener("storage", ({ key }) => key === TOKEN && location.reload());
