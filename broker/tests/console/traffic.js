const assert = require("node:assert/strict");
const amqp = require("amqplib");
const { eventually, inBrowser } = require("./browser.js");

inBrowser(async (user, page) => {
  await user.logIn("guest", "guest");
  await user.sees("There are no queues");

  const connection = await amqp.connect(process.env.AMQP_URL, { clientProperties: { connection_name: "<b>till</b>" } });
  connection.on("error", () => {});
  const channel = await connection.createConfirmChannel();
  await channel.assertQueue("orders");
  await channel.prefetch(3);
  await channel.consume("orders", () => {}, { consumerTag: "<i>worker</i>" });
  for (let order = 0; order < 1203; order++) channel.sendToQueue("orders", Buffer.from(`${order}`));
  await channel.waitForConfirms();

  // Nothing is pressed, and the figures arrive.
  const figures = () => user.region("Queued messages").locator("strong").allTextContents();
  await eventually(async () => assert.deepEqual(await figures(), ["1,200", "3"]));
  const published = user.region("Message rates").locator(".accent .line");
  await eventually(async () => assert.match(await published.getAttribute("d"), /[ML]\d+ \d{1,3}\D/));

  await user.open("orders");
  await user.sees("<i>worker</i>", user.region("Consumers"));
  assert.deepEqual(await figures(), ["1,200", "3"]);

  await user.open("Connections");
  await user.sees("<b>till</b>");
  await page.getByRole("table").getByRole("link").click();
  await user.sees("confirms", user.region("channels"));
  const closed = new Promise((resolve) => connection.once("close", resolve));
  await user.complete("Close");
  assert.equal((await closed).code, 320);
  await user.sees("There are no connections");

  await page.context().setOffline(true);
  await user.sees("The broker does not answer");
  await page.context().setOffline(false);
  await page.getByText("The broker does not answer").waitFor({ state: "detached" });
});
