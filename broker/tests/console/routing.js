const assert = require("node:assert/strict");
const { api, eventually, inBrowser } = require("./browser.js");

inBrowser(async (user, page) => {
  for (const name of ["billing", "strays"]) await api("PUT", `queues/%2F/${name}`, { durable: true });
  await user.logIn("guest", "guest");
  await user.open("Exchanges");
  await user.complete("New exchange", { Name: "orders" });
  await user.complete("Add binding", { Name: "billing", "Routing key": "order.*.eu#~%" });
  await user.open("Queues", "strays");
  await user.complete("Add binding", { "From exchange": "amq.fanout" });

  const tester = user.region("Where would this key go?");
  async function goesTo(key, names) {
    await user.fill(tester, { "Routing key": key });
    await user.press("Test");
    await user.sees("It would reach", tester);
    assert.deepEqual(await tester.getByRole("link").allTextContents(), names);
  }
  await user.open("Exchanges", "orders");
  await goesTo("order.placed.eu#~%", ["billing"]);
  await goesTo("order.placed.us", []);
  await user.attempt("Publish", { "Routing key": "order.placed.us" });
  await user.isRefused("No queue received the message");

  await user.open("Policies");
  const policy = { Name: "strays", Pattern: "^orders$", "Applies to": "exchanges" };
  await user.complete("New policy", { ...policy, Definition: '{"alternate-exchange": "amq.fanout"}' });
  await user.attempt("New policy", { ...policy, Definition: '{"alternate-exchange": "other"}' });
  await user.isRefused("exists already");
  await user.complete("Edit strays", { Priority: "7" });
  const { priority, definition } = await api("GET", "policies/%2F/strays");
  assert.deepEqual([priority, definition], [7, { "alternate-exchange": "amq.fanout" }]);

  await user.open("Exchanges", "orders");
  await goesTo("order.placed.us", ["strays", "amq.fanout"]);
  assert.equal((await api("GET", "queues/%2F/strays")).messages, 0);
  await user.complete("Publish", { "Routing key": "order.placed.us" });
  assert.equal((await api("GET", "queues/%2F/strays")).messages, 1);

  await user.complete("Unbind");
  await user.sees("There are no bindings");
  await user.complete("Delete");
  await user.open("Policies");
  await user.complete("Delete strays");
  await user.sees("There are no policies");

  await user.open("Exchanges", "(default)");
  await goesTo("billing", ["billing"]);
  await user.open("Exchanges");
  await eventually(async () => assert.equal(await page.getByRole("link", { name: "amq.topic" }).count(), 1));
  assert.equal(await page.getByRole("link", { name: "orders" }).count(), 0);

  // The browser would turn a purge of "." into a request about the queue "contents".
  await page.goto(`${process.env.HTTP_URL}/#/queues/%2F/.`);
  await user.press("Purge");
  await user.sees("A browser cannot address", page.getByRole("status"));
});
