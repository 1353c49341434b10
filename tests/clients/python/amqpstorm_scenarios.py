"""AMQPStorm's management client. The arguments are the HTTP port, the AMQP port and the name for a virtual host."""

import sys
import time
import unittest

import amqpstorm
from amqpstorm.management import ApiError, ManagementApi

HTTP_PORT, AMQP_PORT, HOST = sys.argv[1:]
USER = HOST.strip("/") + "-clerk"
api = ManagementApi(f"http://127.0.0.1:{HTTP_PORT}", "guest", "guest", timeout=60)
check = unittest.TestCase()


def eventually(find):
    deadline = time.monotonic() + 60
    while not (found := find()):
        check.assertLess(time.monotonic(), deadline)
        time.sleep(0.05)
    return found


def node():
    check.assertEqual(api.whoami()["name"], "guest")
    check.assertEqual(api.aliveness_test(HOST), {"status": "ok"})
    check.assertEqual(api.healthchecks.get(), {"status": "ok"})
    check.assertEqual([each["name"] for each in api.nodes()], [api.overview()["node"]])


def accounts():
    api.user.create(USER, "secret", tags="management")
    api.user.set_permission(USER, HOST, configure_regex="^mine")
    check.assertEqual(api.user.get(USER)["tags"], ["management"])
    check.assertEqual(api.user.get_permission(USER, HOST)["configure"], "^mine")
    check.assertCountEqual([each["user"] for each in api.virtual_host.get_permissions(HOST)], ["guest", USER])


def messages():
    api.exchange.declare("orders", "topic", HOST, durable=True)
    for name in ("billing", "mail", "stock"):
        api.queue.declare(name, HOST, durable=True)
    check.assertEqual([queue["name"] for queue in api.queue.list(HOST, page_size=2)], ["billing", "mail", "stock"])
    api.queue.bind("billing", "orders", "paid", HOST)
    check.assertEqual(api.basic.publish("订单", "paid", "orders", HOST), {"routed": True})
    check.assertEqual([message.body for message in api.basic.get("billing", HOST, requeue=True)], ["订单"])
    api.queue.purge("billing", HOST)
    check.assertEqual(api.basic.get("billing", HOST), [])
    api.queue.unbind("billing", "orders", "paid", HOST)
    check.assertEqual(api.exchange.bindings("orders", HOST), [])
    api.queue.delete("billing", HOST)
    with check.assertRaisesRegex(ApiError, "NOT-FOUND"):
        api.queue.get("billing", HOST)


def connections():
    connection = amqpstorm.Connection("127.0.0.1", USER, "secret", port=int(AMQP_PORT), virtual_host=HOST, timeout=60)
    [shown] = eventually(lambda: [each for each in api.connection.list() if each.get("user") == USER])
    api.connection.close(shown["name"])
    eventually(lambda: connection.is_closed)


api.virtual_host.create(HOST)
for scenario in (node, accounts, messages, connections):
    scenario()
    print(scenario.__name__)
api.user.delete([USER])
api.virtual_host.delete(HOST)
