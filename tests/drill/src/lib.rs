//! The drill: real publisher, relay and consumer processes move orders while seeded faults strike.
//!
//! The workers write what they accept and what they do to a journal. The checker reads that and the log of faults,
//! and uses nothing of Ackord's. `docs/guarantees.md` has the results.

mod checker;
mod crew;
mod drill;
mod faults;
mod journal;
mod operator;
mod order;
mod plan;
mod progress;
mod report;
mod rig;
mod soak;
pub mod worker;

pub use checker::Verdict;
pub use drill::run;
pub use plan::{Broker, Fault, Marks, Plan, SETUPS, Setup};
pub use report::{Report, tables};
pub use soak::soak;
