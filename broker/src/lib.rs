//! An AMQP 0-9-1 broker for one machine.
