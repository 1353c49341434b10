//! The workload: orders, and the two subscriptions that owe them an effect.

use ackord::{Message, Subscription};
use serde::{Deserialize, Serialize};

pub const EXCHANGE: &str = "amq.topic";
/// The route of orders without a key, which only billing takes.
pub const PLAIN: &str = "order.placed";
/// The route of orders with an ordering key, which both subscriptions take.
pub const KEYED: &str = "order.changed";
/// Any run of this many orders from one publisher has no key twice.
pub const KEYS: u32 = 256;

/// A publisher numbers its orders upwards, and hands over the next of a key only once the last is accepted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Order {
    pub publisher: u32,
    pub number: u32,
    /// When it was made, in microseconds since 1970.
    pub born: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Desk {
    Billing,
    /// An ordered subscription.
    Shipping,
}

/// One effect that is owed.
pub type Duty = (Order, Desk);

impl Order {
    pub fn id(self) -> String {
        format!("{}-{}", self.publisher, self.number)
    }

    pub fn key(self) -> Option<(u32, u32)> {
        (self.number % 2 == 1).then_some((self.publisher, self.number % KEYS))
    }

    pub fn route(self) -> &'static str {
        if self.key().is_some() { KEYED } else { PLAIN }
    }

    pub fn duties(self) -> impl Iterator<Item = Duty> {
        [Some(Desk::Billing), self.key().map(|_| Desk::Shipping)].into_iter().flatten().map(move |desk| (self, desk))
    }

    /// True of one order in `many`, whatever its key.
    pub fn is_one_in(self, many: u32) -> bool {
        fastrand::Rng::with_seed(u64::from(self.number) << 20 | u64::from(many)).u32(..many) == 0
    }

    pub fn message(self) -> Message {
        let message = Message::json(EXCHANGE, self.route(), &self).with_id(self.id());
        match self.key() {
            Some((publisher, key)) => message.with_ordering_key(format!("{publisher}-{key}")),
            None => message,
        }
    }
}

impl Desk {
    pub const ALL: [Self; 2] = [Self::Billing, Self::Shipping];

    pub fn name(self) -> &'static str {
        match self {
            Self::Billing => "billing",
            Self::Shipping => "shipping",
        }
    }

    pub fn subscription(self) -> Subscription {
        let subscription = Subscription::new(self.name()).bind(EXCHANGE, KEYED);
        match self {
            Self::Billing => subscription.bind(EXCHANGE, PLAIN),
            Self::Shipping => subscription.ordered(),
        }
    }
}
