// What a service does with amqplib, on the broker at AMQP_URL.

const assert = require("node:assert/strict");
const { randomBytes, randomUUID } = require("node:crypto");
const { once } = require("node:events");
const amqp = require("amqplib");

async function declare(channel, options) {
  return (await channel.assertQueue(`node-${randomUUID()}`, options)).queue;
}

function take(channel, queue, count) {
  const messages = [];
  return new Promise((resolve) => {
    channel.consume(queue, (message) => {
      channel.ack(message);
      if (messages.push(message) === count) resolve(messages);
    });
  });
}

async function confirmedWork(channel) {
  const queue = await declare(channel, { arguments: { "x-queue-type": "quorum" } });
  const orders = Array.from({ length: 200 }, (_, id) => ({ id, cents: id + 0.5, tags: ["gift", null] }));
  for (const order of orders) {
    channel.sendToQueue(queue, Buffer.from("order"), { persistent: true, headers: order });
  }
  await channel.waitForConfirms();
  await channel.prefetch(10);
  const headers = (await take(channel, queue, orders.length)).map((message) => message.properties.headers);
  assert.deepEqual(headers, orders);
}

// amqplib mixes the frames of its channels.
async function interleavedBodies(channel, connection) {
  const queue = await declare(channel);
  const bodies = [1, 2, 3].map(() => randomBytes(1_000_000));
  const publishers = await Promise.all(bodies.map(() => connection.createChannel()));
  for (const [index, publisher] of publishers.entries()) {
    publisher.sendToQueue(queue, bodies[index], { messageId: `${index}` });
  }
  for (const message of await take(channel, queue, bodies.length)) {
    assert.ok(message.content.equals(bodies[message.properties.messageId]));
  }
}

async function returnsAndNacks(channel) {
  const returned = [];
  channel.on("return", (message) => returned.push(message.fields.replyText));
  channel.sendToQueue("nowhere", Buffer.alloc(0), { mandatory: true });
  await channel.waitForConfirms();
  assert.deepEqual(returned, ["NO_ROUTE"]);

  const full = await declare(channel, { maxLength: 0, arguments: { "x-overflow": "reject-publish" } });
  channel.sendToQueue(full, Buffer.from("order"));
  await assert.rejects(channel.waitForConfirms(), /nacked/);
}

async function cancellation(channel) {
  const queue = await declare(channel);
  const told = new Promise((resolve) => channel.consume(queue, resolve));
  await channel.deleteQueue(queue);
  assert.equal(await told, null);
}

async function errors(channel, connection) {
  const closed = once(channel, "error");
  await assert.rejects(channel.checkQueue("missing"), /NOT_FOUND - no queue 'missing'/);
  assert.equal((await closed)[0].code, 404);
  await (await connection.createChannel()).checkExchange("amq.topic");
}

async function main() {
  setTimeout(() => assert.fail("a scenario is stuck"), 120_000).unref();
  for (const scenario of [confirmedWork, interleavedBodies, returnsAndNacks, cancellation, errors]) {
    const connection = await amqp.connect(process.env.AMQP_URL);
    await scenario(await connection.createConfirmChannel(), connection);
    await connection.close();
    console.log(scenario.name);
  }
}

main();
