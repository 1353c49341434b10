//! Messages whose bodies can be found in the folder's files, and the files themselves.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use amq_protocol::protocol::{AMQPClass, queue};
use amq_protocol::types::{AMQPValue, FieldTable};

use crate::client::{Client, Delivery};

/// The wire form of properties that say only that a message is persistent.
pub const PERSISTENT: &[u8] = &[0x10, 0, 2];

pub fn body(number: u64) -> Vec<u8> {
    format!("<order {number:0>92}>").into_bytes()
}

pub fn table<const N: usize>(fields: [(&str, AMQPValue); N]) -> FieldTable {
    fields.into_iter().map(|(name, value)| (name.into(), value)).collect::<BTreeMap<_, _>>().into()
}

pub fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

impl Client {
    /// Declares `orders`, and publishes to it with a sync for each message.
    pub fn place(&mut self, numbers: impl IntoIterator<Item = u64>) {
        self.declare("orders", table([])).unwrap();
        for number in numbers {
            self.publish("", "orders", PERSISTENT, &body(number)).unwrap();
            self.await_confirms(0).unwrap();
        }
    }

    /// Fails, and ends the channel, if the queue does not exist.
    pub fn count(&mut self, name: &str) -> std::io::Result<u32> {
        let declare = queue::Declare { queue: name.into(), passive: true, ..Default::default() };
        match self.call(AMQPClass::Queue(queue::AMQPMethod::Declare(declare)))? {
            AMQPClass::Queue(queue::AMQPMethod::DeclareOk(ok)) => Ok(ok.message_count),
            answer => panic!("{answer:?}"),
        }
    }

    pub fn delivery(&mut self) -> Delivery {
        let mut delivery = Delivery::default();
        self.receive(&mut delivery).unwrap();
        delivery
    }

    /// Takes and acks all that a queue holds.
    pub fn drain(mut self, queue: &str) -> Vec<Delivery> {
        let count = self.count(queue).unwrap();
        self.consume(queue, 0).unwrap();
        let deliveries = (0..count).map(|_| self.delivery()).collect();
        self.ack(0, true);
        self.close().unwrap();
        deliveries
    }

    /// Drains a queue of undamaged orders, and returns their numbers.
    pub fn drain_numbers(self, queue: &str) -> Vec<u64> {
        let number = |delivery: Delivery| {
            let number = str::from_utf8(&delivery.body[7..99]).unwrap().parse().unwrap();
            assert_eq!(delivery.body, body(number));
            number
        };
        self.drain(queue).into_iter().map(number).collect()
    }
}

/// Every file of a folder. One that a running broker removes meanwhile is left out.
pub fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter_map(|path| Some((path.clone(), fs::read(path).ok()?))).collect()
}

pub fn size(folder: &Path) -> usize {
    files(folder).values().map(Vec::len).sum()
}

/// The file and offset of an order's body.
pub fn locate(folder: &Path, number: u64) -> (PathBuf, u64) {
    let found = |(path, bytes): (_, Vec<u8>)| Some((path, memchr::memmem::find(&bytes, &body(number))? as u64));
    files(folder).into_iter().find_map(found).expect("the order is in the folder")
}

pub fn overwrite(path: &Path, offset: u64, bytes: &[u8]) {
    fs::File::options().write(true).open(path).unwrap().write_all_at(bytes, offset).unwrap();
}

pub fn truncate(path: &Path, length: u64) {
    fs::File::options().write(true).open(path).unwrap().set_len(length).unwrap();
}
