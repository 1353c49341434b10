//! The broker's figures, in Prometheus's text format. They have no labels, so traffic adds no series.

use std::fmt::Write;

use super::Engine;

/// Totals since the start.
#[derive(Default)]
pub struct Counters {
    pub published: u64,
    pub confirmed: u64,
    pub nacked: u64,
    pub unroutable: u64,
    pub returned: u64,
    pub delivered: u64,
    pub redelivered: u64,
    pub acked: u64,
    pub dead_lettered: u64,
    pub dropped: u64,
    pub free_disk_bytes: u64,
}

/// Appends one series. Names that end in `_total` are counters, and others gauges.
pub fn put_metric(name: &str, help: &str, value: impl std::fmt::Display, out: &mut String) {
    let (name, kind) = (format!("ackord_broker_{name}"), if name.ends_with("_total") { "counter" } else { "gauge" });
    writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {value}").expect("a string takes any text");
}

impl Engine {
    pub fn metrics(&self) -> String {
        let counters = &self.counters;
        let ready = self.queues.values().map(|queue| queue.ready(&self.store).messages).sum();
        let kept =
            self.queues.values().filter_map(|queue| queue.limbo).map(|lane| self.store.ready(lane).messages).sum();
        let bindings = self.exchanges.values().map(|exchange| exchange.outbound.len() as u64).sum();
        let series = [
            ("published_total", "Messages received from publishers.", counters.published),
            ("confirmed_total", "Publishes confirmed.", counters.confirmed),
            ("nacked_total", "Publishes refused with a nack.", counters.nacked),
            ("unroutable_total", "Publishes that matched no queue.", counters.unroutable),
            ("returned_total", "Mandatory publishes returned.", counters.returned),
            ("delivered_total", "Deliveries, repeated ones included.", counters.delivered),
            ("redelivered_total", "Deliveries flagged as redelivered.", counters.redelivered),
            ("acked_total", "Deliveries acked.", counters.acked),
            ("dead_lettered_total", "Messages sent to a dead-letter exchange.", counters.dead_lettered),
            ("dropped_total", "Messages rejected, expired or pushed out, with nowhere to go.", counters.dropped),
            ("written_bytes_total", "Bytes appended to the log.", self.store.appended_bytes()),
            ("messages_ready", "Messages that wait for a consumer.", ready),
            (
                "messages_unacked",
                "Messages that wait for an ack.",
                self.queues.values().map(|queue| queue.unacked).sum(),
            ),
            ("dead_letters_kept", "Dead letters that wait for a queue to take them.", kept),
            ("connections", "Connections, in-process ones included.", self.connections.len() as u64),
            ("channels", "Open channels.", self.channels.len() as u64),
            ("consumers", "Consumers.", self.consumers.len() as u64),
            ("queues", "Queues.", self.queues.len() as u64),
            ("bindings", "Bindings.", bindings),
            ("disk_bytes", "The size of the log's files.", self.store.disk_bytes()),
            ("disk_free_bytes", "Free space on the data folder's disk.", counters.free_disk_bytes),
            ("client_memory_bytes", "Memory held for clients' buffers and unacked deliveries.", self.memory_bytes()),
            ("disk_alarm", "1 while publishers are blocked for want of disk.", self.alarms.disk.into()),
            ("memory_alarm", "1 while publishers are blocked for want of memory.", self.alarms.memory.into()),
            (
                "compacting",
                "1 while live messages are being moved out of sparse files.",
                self.store.is_compacting().into(),
            ),
        ];
        let mut text = String::new();
        series.into_iter().for_each(|(name, help, value)| put_metric(name, help, value, &mut text));
        text
    }
}
