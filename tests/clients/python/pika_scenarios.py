"""What a service does with pika, on the broker at AMQP_URL."""

import datetime
import decimal
import os
import unittest
import uuid

import pika

check = unittest.TestCase()


def declare(channel, arguments=None):
    return channel.queue_declare(f"pika-{uuid.uuid4()}", durable=True, arguments=arguments).method.queue


def deliveries(channel, queue, **options):
    for method, properties, body in channel.consume(queue, inactivity_timeout=60, **options):
        assert method is not None, "nothing came"
        yield method, properties, body


def properties(channel):
    headers = {
        "text": "größe",
        "bytes": b"\xff\x00",
        "large": 2**40,
        "price": decimal.Decimal("19.99"),
        "nested": {"list": [1, True, None]},
    }
    placed = datetime.datetime(2024, 5, 6, 7, 8, 9, tzinfo=datetime.UTC)
    sent = pika.BasicProperties(headers={**headers, "placed": placed}, correlation_id=b"\xff\xfe", delivery_mode=2)
    queue, body = declare(channel), os.urandom(400_000)
    channel.basic_publish("", queue, body, sent)
    _, received, received_body = next(deliveries(channel, queue))
    check.assertEqual(received.headers.pop("placed").replace(tzinfo=datetime.UTC), placed)
    check.assertEqual((received.headers, received.correlation_id), (headers, b"\xff\xfe"))
    assert received_body == body


def confirms(channel):
    queue = declare(channel, {"x-max-length": 1, "x-overflow": "reject-publish"})
    channel.confirm_delivery()
    channel.basic_publish("", queue, b"fits", mandatory=True)
    with check.assertRaises(pika.exceptions.NackError):
        channel.basic_publish("", queue, b"too many")
    with check.assertRaises(pika.exceptions.UnroutableError):
        channel.basic_publish("", "nowhere", b"lost", mandatory=True)


def retry_loop(channel):
    wait = f"pika-{uuid.uuid4()}"
    work = declare(channel, {"x-queue-type": "quorum", "x-dead-letter-exchange": "", "x-dead-letter-routing-key": wait})
    back = {"x-message-ttl": 10, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": work}
    channel.queue_declare(wait, durable=True, arguments=back)
    channel.basic_publish("", work, b"order")
    arriving = deliveries(channel, work)
    for _ in range(3):
        channel.basic_reject(next(arriving)[0].delivery_tag, requeue=False)
    deaths = next(arriving)[1].headers["x-death"]
    check.assertEqual([(death["reason"], death["count"]) for death in deaths], [("expired", 3), ("rejected", 3)])


def direct_reply(channel):
    def answer(server, _method, request, body):
        server.basic_publish("", request.reply_to, body.upper())

    queue, answers = declare(channel), []
    channel.connection.channel().basic_consume(queue, answer, auto_ack=True)
    channel.basic_consume("amq.rabbitmq.reply-to", lambda *reply: answers.append(reply[-1]), auto_ack=True)
    channel.basic_publish("", queue, b"paid", pika.BasicProperties(reply_to="amq.rabbitmq.reply-to"))
    for _ in range(60):
        if not answers:
            channel.connection.process_data_events(time_limit=1)
    check.assertEqual(answers, [b"PAID"])


def errors(channel):
    with check.assertRaisesRegex(pika.exceptions.ChannelClosedByBroker, "406.*inequivalent arg 'durable'"):
        channel.queue_declare(declare(channel), durable=False)
    with check.assertRaisesRegex(pika.exceptions.ProbableAuthenticationError, "ACCESS_REFUSED"):
        pika.BlockingConnection(pika.URLParameters(os.environ["AMQP_URL"].replace(":guest@", ":other@")))


for scenario in (properties, confirms, retry_loop, direct_reply, errors):
    with pika.BlockingConnection(pika.URLParameters(os.environ["AMQP_URL"])) as connection:
        scenario(connection.channel())
    print(scenario.__name__)
