//! What a reply must wait for before it leaves the server.

use std::future::poll_fn;
use std::time::Instant;

use dolerite_store::Receipt;
use futures_lite::future::or;
use tokio::sync::watch;

use crate::{Error, ErrorKind, LazyTimer, Result};

/// The receipts of the commits that a session's replies may reveal, but that are not durable yet.
#[derive(Clone, Default)]
pub struct ReceiptSet {
    local: Vec<Receipt>,
    remote: Option<watch::Receiver<Option<Result<()>>>>,
    deadline: Option<Instant>,
}

impl ReceiptSet {
    /// A set that stands for another node's commits, and the function that gives it their outcome.
    pub fn remote() -> (Self, impl FnOnce(Result<()>) + Send) {
        let (sender, receiver) = watch::channel(None);
        let receipt = Self {
            remote: Some(receiver),
            ..Self::default()
        };
        let resolve = move |outcome| {
            sender.send_replace(Some(outcome));
        };
        (receipt, resolve)
    }

    /// Makes [`ReceiptSet::durable_with`] give up at `deadline`, with the outcome unknown.
    pub fn until(self, deadline: Option<Instant>) -> Self {
        Self { deadline, ..self }
    }

    pub(crate) fn add(&mut self, receipt: &Receipt) {
        // An earlier commit can fail although a later one succeeds, so only successes are dropped.
        let still_matters = |earlier: &Receipt| {
            !earlier.is_same(receipt) && !matches!(earlier.outcome(), Some(Ok(())))
        };
        self.local.retain(still_matters);
        self.local.push(receipt.clone());
    }

    /// The receipt of the newest commit on this node.
    pub(crate) fn newest(&self) -> Option<&Receipt> {
        self.local.last()
    }

    /// Waits for the disk. On an error, that error must be sent in place of the replies. Keep `timer` from one
    /// wait to the next, so that a deadline does not cost a timer for each commit.
    pub async fn durable_with(&self, timer: &mut LazyTimer) -> Result<()> {
        let Some(deadline) = self.deadline else {
            return self.outcome().await;
        };
        let expiry = poll_fn(|context| timer.poll(context, deadline).map(|()| Err(timed_out())));
        or(self.outcome(), expiry).await
    }

    async fn outcome(&self) -> Result<()> {
        for receipt in &self.local {
            receipt.durable().await?;
        }
        let Some(mut remote) = self.remote.clone() else {
            return Ok(());
        };
        let resolved = Box::pin(remote.wait_for(Option::is_some)).await;
        let outcome = resolved.ok().and_then(|outcome| outcome.clone());
        outcome.unwrap_or_else(|| Err(dolerite_store::Error::Closed.into()))
    }
}

impl From<Receipt> for ReceiptSet {
    fn from(receipt: Receipt) -> Self {
        Self {
            local: vec![receipt],
            ..Self::default()
        }
    }
}

fn timed_out() -> Error {
    let message =
        "the commit did not become durable within the statement timeout, and may yet do so";
    Error::new(ErrorKind::OutcomeUnknown, message)
}
