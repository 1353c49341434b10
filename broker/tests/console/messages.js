const assert = require("node:assert/strict");
const { api, inBrowser } = require("./browser.js");

const BODY = '订单已支付 <img src="x" onerror="document.title=1"><script>document.title=2</script> &amp; <b>谢谢</b>';
const QUEUE = "<i>订单</i> #1/?%";
const DEAD = `${QUEUE}.dead`;

const queuePath = (name) => `queues/%2Ftest/${encodeURIComponent(name)}`;
const depths = () => Promise.all([DEAD, QUEUE].map(async (name) => (await api("GET", queuePath(name))).messages));

inBrowser(async (user, page) => {
  await user.logIn("guest", "guest");
  await user.open("Virtual hosts");
  await user.complete("New virtual host", { Name: "/test" });
  await user.open("Users");
  await user.complete("New user", { Name: "店员", Password: "密码 1", "Password again": "密码 1", management: true });
  await user.open("Permissions");
  await user.complete("Grant access", { User: "店员", "Virtual host": "/test" });
  await user.press("Log out");
  await user.logIn("店员", "密码 1");

  for (const name of [QUEUE, DEAD]) {
    await user.open("Queues");
    await user.complete("New queue", { Name: name });
    assert.equal(await page.getByRole("heading", { name, exact: true }).textContent(), name);
  }
  await user.attempt("Publish", { Headers: "{broken" });
  await user.isRefused("Headers must be valid JSON");
  await user.complete("Publish", { Body: BODY, Headers: '{"<u>备注</u>": "<hr>", "order": 9007199254740993}' });
  await user.complete("Publish", { Body: '{"id":9007199254740993,"note":"a, {b}: \\"c\\"","lines":[]}' });

  const messages = user.region("Messages");
  async function peek(count) {
    await user.press("Peek");
    await user.sees(`The first ${count} message`, messages);
    return messages.locator("pre").allTextContents();
  }
  const laidOut = '{\n  "id": 9007199254740993,\n  "note": "a, {b}: \\"c\\"",\n  "lines": []\n}';
  assert.deepEqual(await peek(2), [BODY, laidOut]);
  const envelope = await messages.locator("dt, dd").allTextContents();
  for (const text of ["<u>备注</u>", "<hr>", "9007199254740993"]) assert(envelope.includes(text), text);
  assert.equal(await page.locator("main").locator("img, script, b, i, u, hr").count(), 0);
  assert.deepEqual(await depths(), [2, 0]);

  await user.attempt("Move", { "To queue": "missing" });
  await user.isRefused(/missing|not found/i);
  // The destination is filled in: a subscription's dead letters go back to it.
  await user.complete("Move", { "How many": "1" });
  assert.deepEqual(await depths(), [1, 1]);
  await user.open("Queues", QUEUE);
  assert.deepEqual(await peek(1), [BODY]);
  assert.equal(await messages.getByText("redelivered").count(), 0);

  await user.press("Purge");
  await user.sees("1 at present", user.dialog);
  await page.keyboard.press("Enter");
  await user.dialog.waitFor({ state: "detached" });
  assert.deepEqual(await depths(), [1, 1]);
  await user.complete("Purge");
  assert.deepEqual(await depths(), [1, 0]);

  await api("PUT", queuePath("full"), {
    durable: true,
    arguments: { "x-max-length": 0, "x-overflow": "reject-publish" },
  });
  await user.open("Queues", DEAD);
  await user.attempt("Move", { "To queue": "full" });
  await user.isRefused("Moved 0 messages to full. The rest stay here");
  assert.deepEqual(await depths(), [1, 0]);

  await user.complete("Delete");
  await user.sees("1–2 of 2");
});
