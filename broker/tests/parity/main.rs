//! The bundled broker beside a real RabbitMQ.

mod brokers;
mod client;

mod compatibility;
mod management;
