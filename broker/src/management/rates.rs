//! Rates and their history, from a sample of the engine's counts every five seconds. The counts shown are live.

use std::collections::VecDeque;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::Value;
use slotmap::SecondaryMap;

use super::Api;
use super::call::Call;
use crate::engine::{ChannelKey, Engine, Figures, HostKey, QueueKey};

const INTERVAL: Duration = Duration::from_secs(5);
/// Ten minutes, with both ends.
const KEPT_SAMPLES: usize = 121;

/// The names of a figure and of its details, and how to read it.
type Series = (&'static str, &'static str, fn(&Figures) -> u64);

const DEPTHS: [Series; 3] = [
    ("messages", "messages_details", |it| it.ready + it.unacked),
    ("messages_ready", "messages_ready_details", |it| it.ready),
    ("messages_unacknowledged", "messages_unacknowledged_details", |it| it.unacked),
];
/// A queue has the first four.
const COUNTS: [Series; 7] = [
    ("publish", "publish_details", |it| it.traffic.published),
    ("deliver_get", "deliver_get_details", |it| it.traffic.delivered),
    ("redeliver", "redeliver_details", |it| it.traffic.redelivered),
    ("ack", "ack_details", |it| it.traffic.acked),
    ("confirm", "confirm_details", |it| it.traffic.confirmed),
    ("return_unroutable", "return_unroutable_details", |it| it.traffic.returned),
    ("drop_unroutable", "drop_unroutable_details", |it| it.traffic.unroutable - it.traffic.returned),
];

#[derive(Default)]
struct Sample {
    at: u64,
    hosts: SecondaryMap<HostKey, Figures>,
    queues: SecondaryMap<QueueKey, Figures>,
    channels: SecondaryMap<ChannelKey, Figures>,
}

impl Sample {
    fn take(engine: &mut Engine) -> Self {
        let view = engine.view();
        Self {
            at: view.now,
            hosts: engine.figures_by_host(),
            queues: view.queues.keys().map(|key| (key, view.queue_figures(key))).collect(),
            channels: view.channels.keys().map(|key| (key, view.channel_figures(key))).collect(),
        }
    }
}

/// The samples, newest first. Only the last two keep their queues and channels.
#[derive(Default)]
pub struct Meters(VecDeque<Sample>);

pub(super) async fn take_samples(api: Arc<Api>) {
    while let Ok(sample) = api.ask(Sample::take).await {
        api.meters().add(sample);
        tokio::time::sleep(INTERVAL).await;
    }
}

impl Api {
    pub(super) fn meters(&self) -> MutexGuard<'_, Meters> {
        self.meters.lock().expect("no holder panics")
    }
}

impl Meters {
    fn add(&mut self, sample: Sample) {
        self.0.push_front(sample);
        self.0.truncate(KEPT_SAMPLES);
        if let Some(old) = self.0.get_mut(2) {
            (old.queues, old.channels) = Default::default();
        }
    }

    fn measure(&self, series: &'static [Series], now: Figures, read: impl Fn(&Sample) -> Option<Figures>) -> Stats {
        let mut stats = Stats { series, now, rates: [0.0; COUNTS.len()], samples: Vec::new() };
        if let (Some(last), Some(before)) = (self.0.front(), self.0.get(1)) {
            let seconds = (last.at - before.at).max(1) as f64 / 1000.0;
            let [last, before] = [last, before].map(|sample| read(sample).unwrap_or_default());
            for (rate, (.., figure)) in stats.rates.iter_mut().zip(series) {
                *rate = ((figure(&last) as f64 - figure(&before) as f64) / seconds * 10.0).round() / 10.0;
            }
        }
        stats
    }

    /// A queue's depths and counts.
    pub fn queue(&self, key: QueueKey, now: Figures) -> [Stats; 2] {
        [&DEPTHS, &COUNTS[..4]].map(|series| self.measure(series, now, |sample| sample.queues.get(key).copied()))
    }

    pub fn channel(&self, key: ChannelKey, now: Figures) -> Stats {
        self.measure(&COUNTS, now, |sample| sample.channels.get(key).copied())
    }

    /// The depths and counts of some virtual hosts together, with the history that the query asks for.
    pub fn hosts(&self, keys: &[HostKey], now: Figures, call: &Call) -> [Stats; 2] {
        let total = |sample: &Sample| {
            let mut total = Figures::default();
            keys.iter().filter_map(|&key| sample.hosts.get(key)).for_each(|&figures| total += figures);
            total
        };
        [(&DEPTHS[..], "lengths"), (&COUNTS, "msg_rates")].map(|(series, range)| {
            let steps = |name| {
                let seconds: u64 = call.option(&format!("{range}_{name}"))?.parse().ok()?;
                usize::try_from(seconds / INTERVAL.as_secs()).ok()
            };
            let mut stats = self.measure(series, now, |sample| Some(total(sample)));
            if let Some((age, step)) = steps("age").zip(steps("incr")) {
                let samples = self.0.iter().take(age.saturating_add(1)).step_by(step.max(1));
                stats.samples = samples.map(|sample| (sample.at, total(sample))).collect();
            }
            stats
        })
    }
}

/// Serializes as each figure, and beside it the details with its rate.
#[derive(Default)]
pub struct Stats {
    series: &'static [Series],
    now: Figures,
    rates: [f64; COUNTS.len()],
    samples: Vec<(u64, Figures)>,
}

impl Stats {
    /// A figure or a rate, by its path in the JSON.
    pub fn column(&self, path: &str) -> Option<Value> {
        self.series.iter().zip(self.rates).find_map(|(&(name, details, figure), rate)| match path {
            _ if path == name => Some(figure(&self.now).into()),
            _ => (path.strip_suffix(".rate") == Some(details)).then(|| rate.into()),
        })
    }
}

#[derive(Serialize)]
struct Details {
    rate: f64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    samples: Vec<Point>,
}

#[derive(Serialize)]
struct Point {
    sample: u64,
    timestamp: u64,
}

impl Serialize for Stats {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for (&(name, details, figure), rate) in self.series.iter().zip(self.rates) {
            let points = self.samples.iter().map(|(at, figures)| Point { sample: figure(figures), timestamp: *at });
            map.serialize_entry(name, &figure(&self.now))?;
            map.serialize_entry(details, &Details { rate, samples: points.collect() })?;
        }
        map.end()
    }
}
