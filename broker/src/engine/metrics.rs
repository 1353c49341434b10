//! The broker's figures, in Prometheus's text format. They have no labels, so traffic adds no series.

use std::fmt::{Display, Write};
use std::time::Duration;

use super::Engine;
use super::traffic::Traffic;

/// The upper bounds of the buckets of sync time, in seconds.
const SYNC_BOUNDS: [f64; 12] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, f64::INFINITY];

/// Totals since the start.
#[derive(Default)]
pub struct Counters {
    /// What the virtual hosts that are gone carried.
    pub past_traffic: Traffic,
    pub rejected: u64,
    pub requeued: u64,
    pub dead_lettered: u64,
    pub dropped: u64,
    pub failed_logins: u64,
    pub connections_closed: u64,
    pub channels_closed: u64,
    pub queues_declared: u64,
    pub queues_removed: u64,
    pub free_disk_bytes: u64,
    /// How many syncs took no longer than each bound.
    syncs: [u64; SYNC_BOUNDS.len()],
    sync_time: Duration,
}

/// Appends a metric's description and samples. A sample starts with what follows the name, such as labels.
pub fn put_metric<S: Display, V: Display>(
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = (S, V)>,
    out: &mut String,
) {
    let kind = match name.rsplit('_').next() {
        Some("total") => "counter",
        Some("seconds") => "histogram",
        _ => "gauge",
    };
    let name = format!("ackord_broker_{name}");
    writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}")
        .and_then(|()| samples.into_iter().try_for_each(|(suffix, value)| writeln!(out, "{name}{suffix} {value}")))
        .expect("a string takes any text");
}

impl Engine {
    /// The writer took so long over one group of batches.
    pub fn count_sync(&mut self, took: Duration) {
        self.counters.sync_time += took;
        for (count, bound) in self.counters.syncs.iter_mut().zip(SYNC_BOUNDS) {
            *count += u64::from(took.as_secs_f64() <= bound);
        }
    }

    pub fn metrics(&self) -> String {
        let (counters, traffic) = (&self.counters, self.total_traffic());
        let ready = self.queues.values().map(|queue| queue.ready(&self.store).messages).sum();
        let kept =
            self.queues.values().filter_map(|queue| queue.limbo).map(|lane| self.store.ready(lane).messages).sum();
        let bindings = self.exchanges.values().map(|exchange| exchange.outbound.len() as u64).sum();
        let series = [
            ("published_total", "Messages received from publishers.", traffic.published),
            ("confirmed_total", "Publishes confirmed.", traffic.confirmed),
            ("nacked_total", "Publishes refused with a nack.", traffic.nacked),
            ("unroutable_total", "Publishes that matched no queue.", traffic.unroutable),
            ("returned_total", "Mandatory publishes returned.", traffic.returned),
            ("delivered_total", "Deliveries, repeated ones included.", traffic.delivered),
            ("redelivered_total", "Deliveries flagged as redelivered.", traffic.redelivered),
            ("acked_total", "Deliveries acked.", traffic.acked),
            ("rejected_total", "Deliveries that consumers nacked or rejected for good.", counters.rejected),
            ("requeued_total", "Deliveries that went back by a nack or a closed channel.", counters.requeued),
            ("failed_logins_total", "Logins refused, on either port.", counters.failed_logins),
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
            (
                "disk_free_limit_bytes",
                "The free space below which the disk alarm sounds.",
                self.config.min_free_disk_bytes,
            ),
            (
                "client_memory_limit_bytes",
                "The memory above which the memory alarm sounds.",
                self.config.max_memory_bytes,
            ),
            ("disk_alarm", "1 while publishers are blocked for want of disk.", self.alarms.disk.into()),
            ("memory_alarm", "1 while publishers are blocked for want of memory.", self.alarms.memory.into()),
            (
                "compacting",
                "1 while live messages are being moved out of sparse files.",
                self.store.is_compacting().into(),
            ),
        ];
        let mut text = String::new();
        series.into_iter().for_each(|(name, help, value)| put_metric(name, help, [("", value)], &mut text));
        let buckets = SYNC_BOUNDS.iter().zip(counters.syncs).map(|(bound, count)| {
            (format!("_bucket{{le=\"{}\"}}", bound.to_string().replace("inf", "+Inf")), count as f64)
        });
        let totals =
            [("_sum", counters.sync_time.as_secs_f64()), ("_count", counters.syncs[SYNC_BOUNDS.len() - 1] as f64)];
        let samples = buckets.chain(totals.map(|(suffix, value)| (suffix.to_owned(), value)));
        put_metric("sync_duration_seconds", "Time to write and sync one group of batches.", samples, &mut text);
        text
    }
}
