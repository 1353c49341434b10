// Runs a scenario in Chromium. It also fails on a script error, a breach of the page's policy, or an outside request.

const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const { setTimeout: pause } = require("node:timers/promises");
const { chromium } = require("playwright-core");

const { HTTP_URL } = process.env;
const PATIENCE_MS = 120_000;

/** Calls the API as guest, past the console, to arrange things and to check what the console did. */
async function api(method, resource, body) {
  const response = await fetch(`${HTTP_URL}/api/${resource}`, {
    method,
    headers: { Authorization: `Basic ${btoa("guest:guest")}`, "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });
  const text = await response.text();
  assert(response.ok, `${method} ${resource}: ${response.status} ${text}`);
  return text && JSON.parse(text);
}

/** Repeats `check` until it stops throwing. */
async function eventually(check) {
  const deadline = Date.now() + PATIENCE_MS;
  while (Date.now() < deadline) {
    try {
      return await check();
    } catch {
      await pause(50);
    }
  }
  return check();
}

/** What a user does, by the labels that they see. */
class Visitor {
  constructor(page) {
    this.page = page;
    this.dialog = page.getByRole("dialog");
  }

  async logIn(name, password) {
    await this.fill(this.page, { "User name": name, Password: password });
    await this.press("Log in");
  }

  async open(...links) {
    for (const name of links) await this.page.getByRole("link", { name, exact: true }).first().click();
  }

  press(name, within = this.page) {
    return within.getByRole("button", { name, exact: true }).click();
  }

  async fill(within, fields) {
    for (const [label, value] of Object.entries(fields)) {
      const field = within.getByLabel(label, { exact: value !== true });
      if (value === true) await field.check();
      else if (await field.evaluate(({ tagName }) => tagName === "SELECT")) await field.selectOption(value);
      else await field.fill(value);
    }
  }

  /** Opens a dialog with a button, fills it in, and submits it. */
  async attempt(button, fields = {}) {
    await this.press(button);
    await this.fill(this.dialog, fields);
    await this.dialog.getByRole("button").last().click();
  }

  async complete(button, fields) {
    await this.attempt(button, fields);
    await this.dialog.waitFor({ state: "detached" });
  }

  async isRefused(reason) {
    await this.sees(reason, this.dialog.getByRole("alert"));
    await this.press("Cancel");
  }

  sees(text, within = this.page) {
    return within.getByText(text).first().waitFor();
  }

  region(name) {
    return this.page.getByRole("region", { name, exact: true });
  }
}

async function inBrowser(scenario) {
  // Some of Playwright's calls have no deadline of their own.
  pause(3 * PATIENCE_MS).then(() => assert.fail("the scenario hangs"));
  const browser = await chromium.launch({
    executablePath: execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
    // Chromium refuses to start in its sandbox as root.
    chromiumSandbox: process.getuid() !== 0,
    args: ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
  });
  const context = await browser.newContext();
  context.setDefaultTimeout(PATIENCE_MS);
  const page = await context.newPage();
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("console", (message) => /Security Policy|Trusted/.test(message.text()) && faults.push(message.text()));
  page.on("request", (request) => new URL(request.url()).origin === HTTP_URL || faults.push(request.url()));
  try {
    await page.goto(HTTP_URL);
    await scenario(new Visitor(page), page);
    assert.deepEqual(faults, []);
  } catch (error) {
    console.error(error, faults, await page.locator("body").ariaSnapshot());
    process.exitCode = 1;
  }
  await browser.close();
  // A scenario that failed may have left a socket open.
  process.exit();
}

module.exports = { api, eventually, inBrowser };
