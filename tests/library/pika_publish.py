"""Publishes as another team's service would: pika_publish.py URL QUEUE KIND:ID...

KIND says where the ID goes: `property`, `spring`, `none`, or `binary` for a correlation ID that is not text.
`nul` has a NUL in every short string, and `bulky` has headers that nearly fill a frame, under Ackord's own prefix.
"""

import json
import sys

import pika

url, queue, *messages = sys.argv[1:]
with pika.BlockingConnection(pika.URLParameters(url)) as connection:
    channel = connection.channel()
    channel.confirm_delivery()
    for message in messages:
        kind, message_id = message.split(":")
        properties = {
            "property": {"message_id": message_id},
            "spring": {"headers": {"spring_returned_message_correlation": message_id}},
            "none": {},
            "nul": {
                **dict.fromkeys(["message_id", "correlation_id", "type", "app_id", "reply_to"], f"n\0{message_id}"),
                **dict.fromkeys(["content_type", "content_encoding"], "\0"),
                "headers": {"h\0": 1, "nested": [{"deep\0": {"deeper\0": 2}}], "tier": 3},
            },
            "bulky": {"message_id": message_id, "correlation_id": message_id, "headers": {"ackord-x": "x" * 125_000}},
            "binary": {"message_id": message_id, "correlation_id": b"\xff\xfe"},
        }[kind]
        body = json.dumps({"order_id": message_id})
        channel.basic_publish("", queue, body, pika.BasicProperties(delivery_mode=2, **properties), mandatory=True)
