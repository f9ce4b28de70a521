//! What a reply must wait for before it leaves the server.

use crate::Result;

/// Stands for commits that replies may reveal, but that are not on disk yet.
#[derive(Clone, Default)]
pub struct Receipt(Vec<dolerite_store::Receipt>);

impl Receipt {
    pub(crate) fn add(&mut self, receipt: &dolerite_store::Receipt) {
        // An earlier one can fail although a later one succeeds, so only successes are dropped.
        let still_matters = |earlier: &dolerite_store::Receipt| {
            !earlier.is_same(receipt) && !matches!(earlier.outcome(), Some(Ok(())))
        };
        self.0.retain(still_matters);
        self.0.push(receipt.clone());
    }

    /// Waits for the disk. On an error, that error must be sent in place of the replies.
    pub async fn durable(&self) -> Result<()> {
        for receipt in &self.0 {
            receipt.durable().await?;
        }
        Ok(())
    }
}

impl From<dolerite_store::Receipt> for Receipt {
    fn from(receipt: dolerite_store::Receipt) -> Self {
        Self(vec![receipt])
    }
}
