const assert = require("node:assert/strict");
const { readFile } = require("node:fs/promises");
const { api, eventually, inBrowser } = require("./browser.js");

const nameOf = (number) => `shop.${String(number).padStart(4, "0")}`;

inBrowser(async (user, page) => {
  const { keyboard } = page;
  const focused = () => page.evaluate(() => document.activeElement.ariaLabel ?? document.activeElement.textContent);
  const names = () => page.getByRole("table").getByRole("link").allTextContents();
  const startsWith = (name) => eventually(async () => assert.equal((await names())[0], name));
  async function enterOn(label) {
    for (let presses = 0; (await focused()) !== label; presses++) {
      assert(presses < 200, `Tab does not reach ${label}`);
      await keyboard.press("Tab");
    }
    await keyboard.press("Enter");
  }

  await user.sees("Log in to the broker");
  await keyboard.type("guest");
  await keyboard.press("Tab");
  await keyboard.type("guest\n");

  const queues = Array.from({ length: 10_000 }, (_, number) => {
    return { vhost: "/", name: nameOf(number), durable: true, auto_delete: false, arguments: {} };
  });
  const buffer = Buffer.from(`\uFEFF${JSON.stringify({ queues })}\r\n`);
  await user.press("Import definitions");
  await page.getByLabel("File").setInputFiles({ name: "shops.json", mimeType: "application/json", buffer });
  await enterOn("Import");
  await user.dialog.waitFor({ state: "detached" });
  const [download] = await Promise.all([page.waitForEvent("download"), enterOn("Export definitions")]);
  assert.equal(JSON.parse(await readFile(await download.path())).queues.length, 10_000);

  await keyboard.type("gq");
  await user.sees("1–50 of 10,000");
  assert.equal((await names()).length, 50);
  await enterOn("Next page");
  await startsWith(nameOf(50));

  const message = { routing_key: nameOf(7777), payload: "", payload_encoding: "string", properties: {} };
  await api("POST", "exchanges/%2F/amq.default/publish", message);
  await enterOn("Total");
  await startsWith(nameOf(7777));

  await keyboard.type("/.777");
  await user.sees("1–10 of 10");
  await page.getByRole("link", { name: nameOf(7777) }).focus();
  // A refresh that moves the row takes the focus with it.
  for (const _ of [1, 2])
    await api("POST", "exchanges/%2F/amq.default/publish", { ...message, routing_key: nameOf(7771) });
  await startsWith(nameOf(7771));
  assert.equal(await focused(), nameOf(7777));

  await keyboard.press("Enter");
  await user.region("Messages").waitFor();
  await enterOn("Delete");
  await user.dialog.waitFor();
  await keyboard.press("Escape");
  await user.dialog.waitFor({ state: "detached" });
  assert.equal(await focused(), "Delete");
  await page.goBack();
  await user.sees("1–10 of 10");
  await startsWith(nameOf(7771));

  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await page.emulateMedia({ colorScheme: "dark" });
  assert.notEqual(await background(), light);
  await enterOn("Switch between light and dark");
  await page.reload();
  await user.sees("1–10 of 10");
  assert.equal(await background(), light);
});
