const assert = require("node:assert/strict");
const { once } = require("node:events");
const { createServer } = require("node:http");
const { api, inBrowser } = require("./browser.js");

const { HTTP_URL } = process.env;

/** Visits a page on another port, which posts a form to the API and frames the console. */
async function visitOtherSite(context) {
  const site = createServer((_, response) => {
    response.setHeader("Content-Type", "text/html");
    response.end(`<iframe src="${HTTP_URL}"></iframe>
      <form method="post" enctype="text/plain" action="${HTTP_URL}/api/queues/%2F/orders/get">
        <input name='{"count":1,"ackmode":"ack_requeue_false","encoding":"auto","rest":"' value='"}'><button>Go</button>
      </form>`);
  }).listen(0, "127.0.0.1");
  await once(site, "listening");
  const page = await context.newPage();
  // The browser now remembers a password for the API, and sends it with any request there.
  assert.equal((await page.goto(`${HTTP_URL.replace("//", "//guest:guest@")}/api/whoami`)).status(), 200);

  await page.goto(HTTP_URL);
  const writeMarkup = () => document.body.insertAdjacentHTML("beforeend", "<b>markup</b>");
  await assert.rejects(page.evaluate(writeMarkup), /TrustedHTML/);

  await page.goto(`http://127.0.0.1:${site.address().port}`);
  assert.match(page.frames()[1].url(), /^chrome-error:/);
  const [response] = await Promise.all([page.waitForResponse(/orders\/get$/), page.getByRole("button").click()]);
  assert.equal(response.status(), 403);
  // Closing a page in the middle of a navigation can wait for ever.
  await page.waitForURL(/orders\/get$/);
  await page.close();
}

inBrowser(async (user, page) => {
  await api("PUT", "queues/%2F/orders", { durable: true });
  const message = { routing_key: "orders", payload: "1", payload_encoding: "string", properties: {} };
  await api("POST", "exchanges/%2F/amq.default/publish", message);
  await api("PUT", "users/clerk", { password: "first", tags: "" });

  await user.logIn("guest", "wrong");
  await user.sees("The user name or the password is wrong");
  await user.logIn("guest", "guest");
  await user.open("Users");
  await user.attempt("New user", { Name: "clerk", Password: "second", "Password again": "second" });
  await user.isRefused("exists already");
  await user.complete("Edit clerk", { management: true });
  await user.open("Permissions");
  await user.complete("Grant access", { User: "clerk", Read: "" });

  await user.open("Virtual hosts");
  await user.complete("New virtual host", { Name: "staging", "Most queues": "5" });
  await user.sees("max-queues: 5");
  await page.getByLabel("Show virtual host").selectOption("staging");
  await user.open("Queues");
  await user.sees("There are no queues");
  await user.open("Virtual hosts");
  await user.attempt("Delete staging", { "Type its name to go on": "stage" });
  await user.isRefused("That is not the name");
  await user.complete("Delete staging", { "Type its name to go on": "staging" });
  assert.equal((await api("GET", "vhosts")).length, 1);

  await visitOtherSite(page.context());
  assert.equal((await api("GET", "queues/%2F/orders")).messages, 1);

  const token = await page.evaluate(() => localStorage.getItem("ackord-token"));
  await user.press("Log out");
  await user.logIn("clerk", "first");
  const reused = await fetch(`${HTTP_URL}/api/whoami`, { headers: { Authorization: `Bearer ${token}` } });
  assert.equal(reused.status, 401);
  await user.sees("No such page");
  const sections = await page.getByRole("navigation").getByRole("link").allTextContents();
  assert.deepEqual(sections, ["Overview", "Queues", "Exchanges", "Connections"]);

  // A refusal is shown, and does not end the session.
  await user.open("Overview", "orders");
  await user.attempt("Purge");
  await user.isRefused(/refused/i);
  await api("PUT", "users/clerk", { password: "third", tags: "management" });
  await user.sees("Log in to the broker");
});
