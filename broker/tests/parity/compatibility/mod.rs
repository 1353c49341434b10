//! AMQP on both brokers: one behaviour suite, random sequences, and other people's clients.

mod connections;
mod consumers;
mod dead_letters;
mod delivery;
mod differential;
mod exchanges;
mod framing;
mod limits;
mod outside_clients;
mod publishing;
mod queue_limits;
mod queues;
mod quorum;
