//! The transactional inbox: a handler's writes and its dedup mark in one commit.
//!
//! The claim is committed first, on its own, which is what counts a crash. The handler's transaction ends by
//! turning that very claim into the mark, so of two workers that both ran, only the lease's owner can commit.

use sqlx::{AssertSqlSafe, Pool, Transaction};

use super::handler::{Handler, handler};
use super::{Delivery, Failure, Handled};
use crate::dedup::sql::mark_in;
use crate::{Payload, Sql};

/// An async function or closure of `(Delivery<T>, &mut sqlx::Transaction<'static, D>)` that gives
/// `Result<(), Failure>`. It is implemented for all of them, and exists to say that their futures are `Send`.
#[diagnostic::on_unimplemented(
    message = "this is not an inbox handler",
    note = "write `async |delivery: Delivery<T>, transaction: &mut sqlx::Transaction<'static, D>| {{ …; Ok(()) }}`"
)]
pub trait InboxHandler<'a, T, D: Sql>: FnOnce(Delivery<T>, &'a mut Transaction<'static, D>) -> Self::Done {
    /// The handler's future.
    type Done: Future<Output = Result<(), Failure>> + Send;
}

impl<'a, T, D: Sql, F, Done> InboxHandler<'a, T, D> for F
where
    F: FnOnce(Delivery<T>, &'a mut Transaction<'static, D>) -> Done,
    Done: Future<Output = Result<(), Failure>> + Send,
{
    type Done = Done;
}

pub(super) fn transactional<T, D, F>(pool: Pool<D>, run: F) -> Handler
where
    T: Payload,
    D: Sql,
    F: for<'a> InboxHandler<'a, T, D> + Clone + Send + Sync + 'static,
{
    handler(move |delivery: Delivery<T>| async move {
        let attempt = delivery.attempt.clone();
        let (settings, ledger) = (&attempt.consumer.settings, &attempt.consumer.ledger);
        let mut transaction = pool.begin_with(AssertSqlSafe(D::begin_handler(settings.timeout, ledger.lease))).await?;
        run(delivery, &mut transaction).await?;
        // This also fails if the handler swallowed an error, after which COMMIT would quietly roll back.
        let marked = mark_in::<D>(
            &mut transaction,
            &attempt.key,
            &attempt.claim,
            &attempt.consumer.mark(&attempt.message, None).value(),
            ledger.retention,
        )
        .await;
        if !marked.map_err(|error| format!("the handler returned Ok, but its transaction had failed: {error}"))? {
            return Err(Failure::retry("the lease was lost, so the transaction was rolled back"));
        }
        transaction.commit().await?;
        Ok(Handled { reply: None, marked: true })
    })
}
