//! What clients have been told, and so what each database may hold after a crash.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use dolerite_store::{Error, Receipt};

use crate::common::{Cell, Rows};

pub const NAMES: [&str; 2] = ["one", "two"];

/// A hash of a database's schema and rows, or `None` if there is no such database.
pub type Contents = Option<u64>;

/// For each name, everything that it may hold.
pub type Allowed = BTreeMap<&'static str, Vec<Contents>>;

pub fn digest<E>(mut query: impl FnMut(&str) -> Result<Rows, E>) -> Result<Contents, E> {
    let mut rows = query("SELECT sql FROM sqlite_schema")?;
    if !rows.is_empty() {
        rows.extend(query("SELECT * FROM kv")?);
    }
    let mut hasher = DefaultHasher::new();
    for cell in rows.iter().flatten() {
        match cell {
            Cell::Blob(blob) => blob.hash(&mut hasher),
            Cell::Text(text) => text.hash(&mut hasher),
            other => format!("{other:?}").hash(&mut hasher),
        }
    }
    Ok(Some(hasher.finish()))
}

#[derive(Default)]
struct Account {
    acknowledged: Contents,
    /// The newest state that has been acknowledged.
    earlier: Vec<Contents>,
    /// Later states whose outcome was reported as unknown.
    doubtful: Vec<Contents>,
    /// States whose commits have not been answered yet, oldest first.
    pending: Vec<(Contents, Receipt)>,
}

#[derive(Default)]
pub struct Ledger(BTreeMap<&'static str, Account>);

impl Ledger {
    /// Brought up to date with the receipts.
    fn account(&mut self, name: &'static str) -> &mut Account {
        let account = self.0.entry(name).or_default();
        for (contents, receipt) in std::mem::take(&mut account.pending) {
            match receipt.outcome() {
                None => account.pending.push((contents, receipt)),
                Some(Ok(())) => {
                    account.earlier.push(account.acknowledged);
                    (account.acknowledged, account.doubtful) = (contents, Vec::new());
                }
                Some(Err(Error::OutcomeUnknown(_))) => account.doubtful.push(contents),
                Some(Err(_)) => {}
            }
        }
        account
    }

    pub fn add(&mut self, name: &'static str, contents: Contents, receipt: Receipt) {
        self.account(name).pending.push((contents, receipt));
    }

    /// What a restarted server has shown is as good as acknowledged, and nothing else may come back.
    pub fn start_from(&mut self, name: &'static str, acknowledged: Contents) {
        *self.account(name) = Account {
            acknowledged,
            ..Account::default()
        };
    }

    /// What a reader must see.
    pub fn durable(&mut self, name: &'static str) -> Contents {
        self.account(name).acknowledged
    }

    pub fn watch(&mut self, name: &'static str) {
        self.account(name).earlier.clear();
    }

    /// Everything that has been durable since [`Ledger::watch`].
    pub fn watched(&mut self, name: &'static str) -> Vec<Contents> {
        let account = self.account(name);
        [&account.earlier[..], &[account.acknowledged]].concat()
    }

    /// What a writer must see.
    pub fn tip(&mut self, name: &'static str) -> Contents {
        let account = self.account(name);
        let last = account.pending.last();
        last.map_or(account.acknowledged, |(contents, _)| *contents)
    }

    pub fn allowed(&mut self) -> Allowed {
        let allowed = NAMES.map(|name| {
            let account = self.account(name);
            let mut allowed = vec![account.acknowledged];
            allowed.extend(&account.doubtful);
            allowed.extend(account.pending.iter().map(|(contents, _)| contents));
            (name, allowed)
        });
        allowed.into()
    }
}
