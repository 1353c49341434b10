//! The same workloads on several brokers in turn.

use std::io::Result;
use std::time::Instant;

use amq_protocol::protocol::{AMQPClass, exchange};
use amq_protocol::types::{AMQPValue, FieldTable};
use amq_protocol::uri::AMQPUri;

use crate::client::Client;
use crate::traffic::{Template, consume_all, publish_all};

const RUNS: usize = 3;

pub struct Contestant {
    pub url: AMQPUri,
    /// The `x-queue-type` to declare, if not the broker's default.
    pub queue_type: Option<String>,
}

/// Which of publishing and consuming is timed. The other is done before or after, if at all.
#[derive(Clone, Copy, PartialEq)]
enum Timed {
    Both,
    Publishing,
    Consuming,
}

#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    timed: Timed,
    /// Each has a connection and an exchange of its own.
    publishers: usize,
    /// The queues of each exchange. Each has one consumer, on a connection of its own.
    fanout: usize,
    /// From each publisher.
    messages: u64,
    size: usize,
    window: u64,
    prefetch: u16,
    ack_every: u64,
}

pub const FLOW: Workload = Workload {
    name: "flow-256B",
    timed: Timed::Both,
    publishers: 1,
    fanout: 1,
    messages: 300_000,
    size: 256,
    window: 1000,
    prefetch: 1000,
    ack_every: 1,
};

pub const WORKLOADS: [Workload; 10] = [
    FLOW,
    Workload { name: "flow-16B", size: 16, ack_every: 100, ..FLOW },
    Workload { name: "flow-4KiB", messages: 60_000, size: 4 << 10, ..FLOW },
    Workload { name: "flow-256KiB", messages: 1500, size: 256 << 10, window: 32, prefetch: 32, ..FLOW },
    Workload { name: "window-1", messages: 1500, window: 1, ..FLOW },
    Workload { name: "window-32", messages: 30_000, window: 32, ..FLOW },
    Workload { name: "queues-64", publishers: 64, messages: 2000, window: 16, prefetch: 100, ..FLOW },
    Workload { name: "fanout-8", fanout: 8, messages: 40_000, size: 1024, ..FLOW },
    Workload { name: "fill", timed: Timed::Publishing, messages: 500_000, ..FLOW },
    Workload { name: "drain", timed: Timed::Consuming, messages: 500_000, ..FLOW },
];

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Prints a row of median rates for each workload, and the first broker's rate over each other's.
pub fn run(workloads: &[Workload], contestants: &[Contestant]) -> Result<()> {
    let addresses =
        contestants.iter().map(|Contestant { url, .. }| format!("{}:{}", url.authority.host, url.authority.port));
    println!("{:12}{}", "messages/s", addresses.map(|address| format!("{address:>24}")).collect::<String>());
    for workload in workloads {
        let mut rates = vec![Vec::new(); contestants.len()];
        for _ in 0..RUNS {
            for (contestant, rates) in contestants.iter().zip(&mut rates) {
                rates.push(workload.measure(contestant)?);
            }
        }
        let rates: Vec<_> = rates.into_iter().map(median).collect();
        let others = rates[1..].iter().map(|rate| format!("{:>24}", format!("{rate:.0} ({:.2}x)", rates[0] / rate)));
        println!("{:12}{:>24.0}{}", workload.name, rates[0], others.collect::<String>());
    }
    Ok(())
}

impl Workload {
    /// Messages a second, counted once in each queue.
    pub fn measure(&self, contestant: &Contestant) -> Result<f64> {
        // The process's ID keeps these apart from anything else that the broker holds.
        let exchanges: Vec<_> =
            (0..self.publishers).map(|index| format!("race.{}.{index}", std::process::id())).collect();
        let mut arguments = FieldTable::default();
        if let Some(kind) = &contestant.queue_type {
            arguments.insert("x-queue-type".into(), AMQPValue::LongString(kind.as_str().into()));
        }
        let (mut admin, mut queues) = (Client::connect(&contestant.url)?, Vec::new());
        for name in &exchanges {
            let (exchange, kind) = (name.as_str().into(), "direct".into());
            let declare = exchange::Declare { exchange, kind, durable: true, auto_delete: true, ..Default::default() };
            admin.call(AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare)))?;
            for queue in (0..self.fanout).map(|index| format!("{name}.{index}")) {
                admin.declare(&queue, arguments.clone())?;
                admin.bind(&queue, name, "k")?;
                queues.push(queue);
            }
        }
        let seconds = match self.timed {
            Timed::Both => self.time(&contestant.url, &exchanges, &queues),
            Timed::Publishing => self.time(&contestant.url, &exchanges, &[]),
            Timed::Consuming => {
                self.time(&contestant.url, &exchanges, &[]).and_then(|_| self.time(&contestant.url, &[], &queues))
            }
        };
        queues.iter().try_for_each(|queue| admin.delete(queue))?;
        admin.close()?;
        Ok((self.messages * queues.len() as u64) as f64 / seconds?)
    }

    fn time(&self, url: &AMQPUri, exchanges: &[String], queues: &[String]) -> Result<f64> {
        // What an earlier run left unwritten is not this one's cost.
        rustix::fs::sync();
        let started = Instant::now();
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            threads.extend(queues.iter().map(|queue| scope.spawn(move || self.consume(url, queue))));
            threads.extend(exchanges.iter().map(|exchange| scope.spawn(move || self.publish(url, exchange))));
            threads.into_iter().try_for_each(|thread| thread.join().expect("a client does not panic"))
        })?;
        Ok(started.elapsed().as_secs_f64())
    }

    fn publish(&self, url: &AMQPUri, exchange: &str) -> Result<()> {
        let (mut client, mut template) = (Client::connect(url)?, Template::new(self.size));
        publish_all(&mut client, self.messages, self.window, |client, number| {
            template.publish(client, exchange, "k", number)
        })?;
        client.close()
    }

    fn consume(&self, url: &AMQPUri, queue: &str) -> Result<()> {
        let mut client = Client::connect(url)?;
        client.consume(queue, self.prefetch)?;
        consume_all(&mut client, 0..self.messages, self.ack_every)?;
        client.close()
    }
}
