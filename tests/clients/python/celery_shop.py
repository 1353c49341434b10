"""A Celery application on the broker at AMQP_URL. Run as a program, it gives a running worker things to do."""

import os
import time
import unittest

from celery import Celery, chain

QUEUE_TYPE = os.environ["QUEUE_TYPE"]
PATIENCE = 60

app = Celery("shop", broker=os.environ["AMQP_URL"], backend="rpc://")
app.conf.update(
    task_default_queue=f"shop-{QUEUE_TYPE}",
    task_default_queue_type=QUEUE_TYPE,
    task_default_exchange_type="topic",
    task_acks_late=True,
    broker_transport_options={"confirm_publish": True},
)
check = unittest.TestCase()


@app.task(name="add")
def add(cents, more):
    return cents + more


@app.task(name="charge", bind=True)
def charge(task, outages):
    if task.request.retries < outages:
        raise task.retry(countdown=0, max_retries=2, exc=ConnectionError("the gateway is down"))
    return task.request.retries


@app.task(name="now")
def now():
    return time.time()


def results():
    pending = [add.delay(cents, 1) for cents in range(30)]
    check.assertEqual([result.get(PATIENCE) for result in pending], list(range(1, 31)))


def chained():
    check.assertEqual(chain(add.s(1, 2), add.s(3), add.s(4))().get(PATIENCE), 10)


def failure():
    with check.assertRaisesRegex(ConnectionError, "the gateway is down"):
        charge.delay(3).get(PATIENCE)


def retry():
    check.assertEqual(charge.delay(2).get(PATIENCE), 2)


def countdown():
    started = time.time()
    check.assertGreater(now.apply_async(countdown=1).get(PATIENCE) - started, 0.9)


def control():
    worker = f"{QUEUE_TYPE}@shop"
    check.assertEqual(app.control.ping([worker], timeout=PATIENCE), [{worker: {"ok": "pong"}}])


if __name__ == "__main__":
    for scenario in (results, chained, failure, retry, countdown, control):
        scenario()
        print(scenario.__name__)
