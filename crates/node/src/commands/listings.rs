//! What `SHOW` says about the server. Each listing has only what its user may know of.

use dolerite_cluster::Placement;
use dolerite_services::sql::text;
use hashbrown::HashMap;

use super::words::Words;
use crate::{Identity, Node, Result, Value, Values};

#[derive(Clone, Copy)]
pub(crate) enum Listing {
    Databases,
    Users,
    Grants,
    Tokens,
    TransactionCounters,
}

impl Listing {
    pub(super) fn parse(words: &mut Words<'_>) -> Option<Self> {
        let all = [
            ("DATABASES", Self::Databases),
            ("USERS", Self::Users),
            ("GRANTS", Self::Grants),
            ("TOKENS", Self::Tokens),
            ("TRANSACTION_COUNTERS", Self::TransactionCounters),
        ];
        (all.into_iter()).find_map(|(word, listing)| words.skip(word).then_some(listing))
    }

    pub fn columns(self, node: &Node) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Databases if node.is_sharded() => {
                &[("name", "TEXT"), ("shard", "INTEGER"), ("leader", "TEXT")]
            }
            Self::Databases => &[("name", "TEXT")],
            Self::Users => &[("name", "TEXT"), ("superuser", "BOOLEAN")],
            Self::Grants => &[("user", "TEXT"), ("database", "TEXT"), ("access", "TEXT")],
            Self::Tokens => &[("id", "TEXT"), ("user", "TEXT"), ("created", "TEXT")],
            Self::TransactionCounters => &[
                ("page_check_commits", "INTEGER"),
                ("replayed_commits", "INTEGER"),
                ("conflicts", "INTEGER"),
            ],
        }
    }

    pub fn rows(self, node: &Node, identity: &Identity) -> Result<Vec<Values>> {
        match self {
            Self::Databases => databases(node, identity),
            Self::Users => users(node, identity),
            Self::Grants => grants(node, identity),
            Self::Tokens => tokens(node, identity),
            Self::TransactionCounters => {
                let all = node.statistics();
                let counters = [
                    &all.page_check_commits,
                    &all.replayed_commits,
                    &all.conflicts,
                ];
                let counts = counters.map(|counter| Value::Integer(counter.get() as i64));
                Ok(vec![Values::from_iter(counts)])
            }
        }
    }
}

fn databases(node: &Node, identity: &Identity) -> Result<Vec<Values>> {
    let nodes = node.membership().filter(|_| node.is_sharded());
    let row = |database: &Placement| {
        let (mut row, shard) = (
            Values::from_iter([text(&database.name)]),
            database.home.shard,
        );
        if let Some(nodes) = &nodes {
            let leader = node
                .leadership(shard)
                .leader
                .and_then(|id| nodes.member(id));
            row.push(Value::Integer(shard.into()));
            row.push(leader.map_or(Value::Null, |leader| text(&leader.name)));
        }
        row
    };
    Ok(node
        .databases_visible_to(identity)?
        .iter()
        .map(row)
        .collect())
}

fn users(node: &Node, identity: &Identity) -> Result<Vec<Values>> {
    let directory = node.accounts.directory();
    let users = directory.users_visible_to(identity)?;
    let accounts = users.iter().map(|user| &user.account);
    let rows = accounts.map(|one| [text(&one.name), Value::Integer(one.is_superuser.into())]);
    Ok(rows.map(Values::from_iter).collect())
}

fn grants(node: &Node, identity: &Identity) -> Result<Vec<Values>> {
    let databases = node.databases_visible_to(identity)?;
    let names: HashMap<u64, &str> = databases
        .iter()
        .map(|one| (one.database_id, &*one.name))
        .collect();
    let directory = node.accounts.directory();
    let mut rows = Vec::new();
    for user in directory.users_visible_to(identity)? {
        rows.extend(user.grants.iter().filter_map(|(id, grant)| {
            Some([&*user.account.name, names.get(id)?, grant.access()?.name()])
        }));
    }
    rows.sort_unstable();
    Ok(rows
        .iter()
        .map(|row| Values::from_iter(row.map(text)))
        .collect())
}

fn tokens(node: &Node, identity: &Identity) -> Result<Vec<Values>> {
    let directory = node.accounts.directory();
    let users = directory.users_visible_to(identity)?;
    let ids = users.iter().flat_map(|user| &user.tokens);
    let mut tokens: Vec<_> = ids.map(|id| &directory.tokens[id]).collect();
    tokens.sort_by_key(|token| (&token.user, &token.created));
    let rows = tokens
        .iter()
        .map(|one| [&*one.id, &one.user, &one.created].map(text));
    Ok(rows.map(Values::from_iter).collect())
}
