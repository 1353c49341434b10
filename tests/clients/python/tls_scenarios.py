"""Both ports over TLS. The arguments are the HTTP port, the AMQP port and the broker's certificate."""

import base64
import http.client
import json
import os
import ssl
import sys
import unittest

import pika

HTTP_PORT, AMQP_PORT, CERTIFICATE = sys.argv[1:]
LOGIN = {"Authorization": "Basic " + base64.b64encode(b"guest:guest").decode()}
check = unittest.TestCase()


def get(connection, path):
    connection.request("GET", f"/api/{path}", headers=LOGIN)
    return json.load(connection.getresponse())


def connect(**options):
    patience = {"socket_timeout": 60, "stack_timeout": 60}
    return pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", int(AMQP_PORT), **patience, **options))


with check.assertRaises((http.client.HTTPException, ConnectionError)):
    get(http.client.HTTPConnection("127.0.0.1", int(HTTP_PORT)), "whoami")
with check.assertRaises(pika.exceptions.AMQPConnectionError):
    connect()
print("plain")

for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(CERTIFICATE)
    context.minimum_version = context.maximum_version = version
    with connect(ssl_options=pika.SSLOptions(context, "127.0.0.1")) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        queue = channel.queue_declare("", exclusive=True).method.queue
        # The large one fills the socket's buffers, and spans many records.
        bodies = [b"", os.urandom(8 << 20), b"paid"]
        for body in bodies:
            channel.basic_publish("", queue, body)
        arriving = channel.consume(queue, auto_ack=True, inactivity_timeout=60)
        check.assertTrue([next(arriving)[2] for _ in bodies] == bodies)
        shown = get(http.client.HTTPSConnection("127.0.0.1", int(HTTP_PORT), context=context), "connections")
        check.assertEqual([each["ssl"] for each in shown], [True])
    print(version.name)
