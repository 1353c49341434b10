//! Short ways to write methods.

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame};
use amq_protocol::protocol::{AMQPClass, BasicProperties, basic, channel, confirm, connection, exchange, queue, tx};
use serde_json::Value;

use super::table;

/// The frame size that every test's client agrees to, less a frame's own bytes.
const BODY_FRAME_BYTES: usize = 8192 - 8;

/// A method's fields, as opposed to the two enums around them.
pub trait Method: Sized {
    fn wrap(self) -> AMQPClass;
    fn within(method: &AMQPClass) -> Option<&Self>;
}

macro_rules! methods {
    ($($class:ident $module:ident: $($name:ident)*;)*) => {$($(
        impl Method for $module::$name {
            fn wrap(self) -> AMQPClass {
                AMQPClass::$class($module::AMQPMethod::$name(self))
            }

            fn within(method: &AMQPClass) -> Option<&Self> {
                if let AMQPClass::$class($module::AMQPMethod::$name(fields)) = method { Some(fields) } else { None }
            }
        }
    )*)*};
}

methods! {
    Connection connection: Start StartOk Tune TuneOk Open OpenOk Close CloseOk Blocked Unblocked UpdateSecret
        UpdateSecretOk;
    Channel channel: Open Flow FlowOk Close CloseOk;
    Exchange exchange: Declare Delete Bind Unbind;
    Queue queue: Declare DeclareOk Bind Unbind Purge PurgeOk Delete DeleteOk;
    Basic basic: Qos Consume ConsumeOk Cancel Publish Return Deliver Get GetOk Ack Nack Reject Recover;
    Confirm confirm: Select;
    Tx tx: Select Commit Rollback;
}

impl Method for AMQPClass {
    fn wrap(self) -> AMQPClass {
        self
    }

    fn within(method: &AMQPClass) -> Option<&Self> {
        Some(method)
    }
}

pub fn durable_queue(name: &str, arguments: Value) -> queue::Declare {
    queue::Declare { queue: name.into(), durable: true, arguments: table(arguments), ..Default::default() }
}

pub fn exchange(name: &str, kind: &str) -> exchange::Declare {
    exchange::Declare { exchange: name.into(), kind: kind.into(), ..Default::default() }
}

pub fn consume(queue: &str) -> basic::Consume {
    basic::Consume { queue: queue.into(), ..Default::default() }
}

pub fn publish(exchange: &str, key: &str) -> basic::Publish {
    basic::Publish { exchange: exchange.into(), routing_key: key.into(), ..Default::default() }
}

/// All the frames of one publish.
pub fn content(channel: u16, publish: basic::Publish, properties: BasicProperties, body: &[u8]) -> Vec<AMQPFrame> {
    let header = AMQPContentHeader { class_id: 60, body_size: body.len() as u64, properties };
    let chunks = body.chunks(BODY_FRAME_BYTES).map(|chunk| AMQPFrame::Body(channel, chunk.into()));
    [AMQPFrame::Method(channel, publish.wrap()), AMQPFrame::Header(channel, header)].into_iter().chain(chunks).collect()
}
