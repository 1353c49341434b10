//! Checking a deployment for what would lose, repeat or strand a message.

mod limits;
mod queues;
mod stores;

use std::time::Duration;

use super::management::ListedQueue;
use super::{Checked, Deployment, Gap, subscriptions_among};

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// All is well.
    Ok,
    /// It could not be looked at.
    NotChecked,
    /// It needs attention, or could cost a message when something else fails.
    Warning,
    /// Messages are held up now, or can be lost or repeated in normal running.
    Problem,
}

/// The result of one check.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The check's name: `broker`, `management`, `alarms`, `dedup`, `eviction`, `persistence`, `memory`, `outbox`,
    /// `consumers`, `dead letters` or `queue limits`.
    pub check: &'static str,
    /// How much it matters.
    pub severity: Severity,
    /// What was found.
    pub text: String,
    /// What to do about a warning or a problem.
    pub fix: Option<String>,
}

/// The traffic that the dedup store must have room for.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// Deliveries a second, over all subscriptions. If there is none, the management API gives the present rate.
    pub per_second: Option<f64>,
    /// How long the subscriptions remember an ID. The default is 24 hours.
    pub retention: Duration,
}

impl Default for Load {
    fn default() -> Self {
        Self { per_second: None, retention: Duration::from_secs(24 * 3600) }
    }
}

impl Finding {
    fn ok(check: &'static str, text: impl Into<String>) -> Self {
        Self { check, severity: Severity::Ok, text: text.into(), fix: None }
    }

    fn not_checked(check: &'static str, reason: impl Into<String>) -> Self {
        Self { severity: Severity::NotChecked, ..Self::ok(check, reason) }
    }

    fn warning(check: &'static str, text: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, fix: Some(fix.into()), ..Self::ok(check, text) }
    }

    fn problem(check: &'static str, text: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { severity: Severity::Problem, ..Self::warning(check, text, fix) }
    }

    fn of_gap(check: &'static str, gap: Gap) -> Self {
        match gap {
            Gap::NotGiven(_) => Self::not_checked(check, gap.to_string()),
            Gap::Failed(error) => {
                Self::problem(check, error, "check the URL and the login, and that the server runs and has room")
            }
        }
    }
}

impl Deployment {
    /// Runs every check. Its only write is a key in the dedup store that lives for a millisecond.
    pub async fn doctor(&self, mut load: Load) -> Vec<Finding> {
        let mut findings = Vec::new();
        let bus = self.connect().await;
        findings.push(match &bus {
            Ok(_) => Finding::ok("broker", "it accepts the login"),
            Err(gap) => Finding::of_gap("broker", gap.clone()),
        });
        let listing = self.survey(&mut findings).await;
        let listed = listing.as_ref().map_or(&[][..], |(queues, _)| queues);
        load.per_second = load.per_second.or(queues::present_rate(listed));

        findings
            .extend(stores::check_dedup(self, load).await.unwrap_or_else(|gap| vec![Finding::of_gap("dedup", gap)]));
        findings.extend(stores::check_outbox(self).await.unwrap_or_else(|gap| vec![Finding::of_gap("outbox", gap)]));

        let subscriptions =
            if self.subscriptions.is_empty() { subscriptions_among(listed) } else { self.subscriptions.clone() };
        match &bus {
            Err(_) => findings.push(Finding::not_checked("consumers", "needs a connection to the broker")),
            Ok(_) if subscriptions.is_empty() && listing.is_err() => {
                findings
                    .push(Finding::not_checked("consumers", "needs the subscriptions' names or the management API"));
            }
            Ok(bus) => {
                for subscription in &subscriptions {
                    findings.extend(queues::check_subscription(bus, subscription, listed).await);
                }
            }
        }
        if let Ok(bus) = bus {
            findings.extend(bus.close().await.err().map(|error| Finding::of_gap("broker", error.into())));
        }

        let Ok((mut listed, is_rabbitmq)) = listing else {
            findings.extend(
                ["alarms", "queue limits"].map(|check| Finding::not_checked(check, "needs the management API")),
            );
            return findings;
        };
        let is_part_of =
            |queue: &ListedQueue, names: &[String]| names.iter().any(|name| queues::belongs_to(queue, name));
        listed.retain(|queue| !queue.exclusive && (self.subscriptions.is_empty() || is_part_of(queue, &subscriptions)));
        findings
            .extend(listed.iter().filter(|queue| !is_part_of(queue, &subscriptions)).filter_map(queues::check_other));
        findings.extend(limits::check(&listed, is_rabbitmq));
        findings
    }

    /// Checks the management API and the alarms, and gives the queues, and whether they are RabbitMQ's.
    async fn survey(&self, findings: &mut Vec<Finding>) -> Checked<(Vec<ListedQueue>, bool)> {
        let read = async {
            let management = self.management()?;
            Checked::Ok((management.queues().await?, management.is_rabbitmq().await?, management.alarms().await?))
        };
        let (queues, is_rabbitmq, alarms) =
            read.await.inspect_err(|gap| findings.push(Finding::of_gap("management", gap.clone())))?;
        findings.push(Finding::ok("management", format!("it lists {} queue(s)", queues.len())));
        findings.push(match &alarms[..] {
            [] => Finding::ok("alarms", "publishers are not blocked"),
            _ => Finding::problem(
                "alarms",
                format!("the broker blocks publishers for want of {}", alarms.join(" and ")),
                "give it more, or start consumers to drain its queues",
            ),
        });
        Ok((queues, is_rabbitmq))
    }
}
