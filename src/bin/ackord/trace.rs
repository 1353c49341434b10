//! `ackord trace`

use ackord::dedup::{Progress, Trace};
use ackord::diagnosis::{Checked, Gap, Standing, Whereabouts};
use ackord::outbox::Row;
use anyhow::{Result, bail};
use serde_json::{Value, json};

use crate::deployment::Parts;
use crate::{dead, outbox, terminal};

/// Find a message by its ID: in the outbox, in each subscription's dedup store, and among the dead letters
///
/// What no URL was given for is "not checked". The exit code is 1 if the ID is nowhere, or the answer is incomplete.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ackord trace order-7 --broker amqp://localhost --management http://localhost:15672 \\\n    \
    --dedup redis://localhost --outbox postgres://localhost/shop"
)]
pub struct Arguments {
    /// The message ID; or the key, to see the mark of a subscription that has a key function
    id: String,
    #[command(flatten)]
    parts: Parts,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
}

/// One line of the answer.
struct Sighting {
    /// `None` is the outbox.
    subscription: Option<String>,
    state: String,
    detail: String,
    /// Further members for `--json`.
    facts: Value,
}

fn not_checked(gap: &Gap) -> (String, String) {
    ("not checked".into(), gap.to_string())
}

fn in_outbox(rows: &Checked<Vec<Row>>) -> Vec<Sighting> {
    let sighting = |(state, detail), facts| Sighting { subscription: None, state, detail, facts };
    let of_row = |row: &Row| {
        let wait = (!row.wait.is_zero()).then(|| format!("due in {}", terminal::rough(row.wait)));
        let age = (!row.age.is_zero()).then(|| format!("waiting for {}", terminal::rough(row.age)));
        let error = row.error.as_ref().map(|error| format!("{} attempt(s): {error}", row.attempts));
        let detail = [age, wait, error].into_iter().flatten().collect::<Vec<_>>().join("; ");
        sighting((outbox::state_name(row), detail), json!({"row": outbox::summary(row)}))
    };
    match rows.as_deref() {
        Err(gap) => vec![sighting(not_checked(gap), json!({}))],
        Ok([]) => vec![sighting(("absent".into(), "sent, or never stored".into()), json!({}))],
        Ok(rows) => rows.iter().map(of_row).collect(),
    }
}

fn describe_mark(mark: &Trace, standing: &Standing) -> (String, String) {
    let attempts = mark.attempts;
    let (state, detail) = match mark.progress {
        Progress::Done => ("done", "copies are dropped".into()),
        Progress::Running => ("running", format!("attempt {}", attempts + 1)),
        Progress::Abandoned => ("abandoned", format!("the worker of attempt {attempts} died; another will take over")),
        Progress::Failed if standing.dead_letters.is_err() => ("failed", "waiting for a retry, or parked".into()),
        // Parking wipes the count.
        Progress::Failed if attempts == 0 => ("failed", "waiting to run again, or parked and then discarded".into()),
        Progress::Failed => ("retrying", format!("{attempts} attempt(s) failed")),
    };
    (state.into(), format!("{detail}; remembered for {} more", terminal::rough(mark.forgotten_in)))
}

fn in_subscription(standing: &Standing) -> Sighting {
    let (mark, letters) = (standing.mark.as_ref().ok().and_then(Option::as_ref), standing.dead_letters.as_ref().ok());
    let is_settled = |mark: &Trace| matches!(mark.progress, Progress::Done | Progress::Running);
    let (state, mut detail) = match (&standing.mark, letters.and_then(|letters| letters.last())) {
        (_, Some(letter)) if !mark.is_some_and(is_settled) => {
            let age = dead::age(letter).map(|age| format!(", {} ago", terminal::rough(age))).unwrap_or_default();
            ("parked".into(), format!("after {} attempt(s){age}: {}", letter.attempts(), letter.error().unwrap_or("-")))
        }
        (Ok(Some(mark)), _) => describe_mark(mark, standing),
        (Ok(None), _) => match &standing.dead_letters {
            // A message can be parked without a mark, and can stay parked after its mark has gone.
            Err(gap @ Gap::Failed(_)) => not_checked(gap),
            _ => ("not seen".into(), "not sent to it, still queued, or forgotten".into()),
        },
        (Err(gap), _) => not_checked(gap),
    };
    if let Some(count @ 1..) = letters.map(Vec::len).filter(|count| state != "parked" || *count > 1) {
        detail += &format!("; {count} parked copies");
    }
    if let Ok(queue) = standing.queue
        && (queue.consumers == 0 || queue.messages > 0)
        && !mark.is_some_and(is_settled)
    {
        detail += &format!("; the queue has {} message(s) and {} consumer(s)", queue.messages, queue.consumers);
    }
    let facts = json!({
        "mark": mark.map(|mark| json!({
            "progress": mark.progress,
            "attempts": mark.attempts,
            "forgotten_in_seconds": mark.forgotten_in.as_secs(),
        })),
        "dead_letters": letters.map(|letters| letters.iter().map(dead::summary).collect::<Value>()),
        "queue": standing.queue.as_ref().ok().map(|queue| json!({"messages": queue.messages, "consumers": queue.consumers})),
    });
    Sighting { subscription: Some(standing.subscription.clone()), state, detail, facts }
}

fn print(whereabouts: &Whereabouts, json: bool) -> Result<()> {
    let mut sightings = in_outbox(&whereabouts.outbox);
    sightings.extend(whereabouts.subscriptions.iter().flatten().map(in_subscription));
    if json {
        return sightings.into_iter().try_for_each(|Sighting { subscription, state, detail, mut facts }| {
            facts["place"] = if subscription.is_some() { "subscription" } else { "outbox" }.into();
            (facts["subscription"], facts["state"], facts["detail"]) =
                (subscription.into(), state.into(), detail.into());
            terminal::print_json(&facts)
        });
    }
    let row = |Sighting { subscription, state, detail, .. }| [subscription.unwrap_or("(outbox)".into()), state, detail];
    terminal::print_table(["WHERE", "STATE", "DETAIL"], sightings.into_iter().map(row))
}

pub async fn run(Arguments { id, parts, json }: Arguments) -> Result<()> {
    let whereabouts = parts.deployment().trace(&id).await;
    print(&whereabouts, json)?;
    let gaps = whereabouts.gaps();
    for gap in &gaps {
        eprintln!("not checked: {}", terminal::plain(&gap.to_string()));
    }
    if gaps.iter().any(|gap| matches!(gap, Gap::Failed(_))) {
        bail!("the answer is incomplete");
    }
    if !whereabouts.is_found() {
        bail!("{id} is in none of the places that were checked");
    }
    Ok(())
}
