//! What `SHOW` says about the server. Each listing has only what its user may know of.

use std::collections::BTreeMap;

use dolerite_engine::sql::statement::Listing;
use dolerite_engine::{Result, Value, Values};
use dolerite_services::sql::text;

use super::{Columns, Commands, Context, sessions};
use crate::accounts::Access;
use crate::identity::Identity;

pub(super) fn columns(listing: Listing, is_sharded: bool) -> Columns {
    match listing {
        Listing::Databases if is_sharded => {
            &[("name", "TEXT"), ("shard", "INTEGER"), ("leader", "TEXT")]
        }
        Listing::Databases => &[("name", "TEXT")],
        Listing::Users => &[("name", "TEXT"), ("superuser", "BOOLEAN")],
        Listing::Grants => &[("user", "TEXT"), ("database", "TEXT"), ("access", "TEXT")],
        Listing::Tokens => &[("id", "TEXT"), ("user", "TEXT"), ("created", "TEXT")],
        Listing::Sessions => sessions::COLUMNS,
        Listing::TransactionCounters => &[
            ("page_check_commits", "INTEGER"),
            ("replayed_commits", "INTEGER"),
            ("conflicts", "INTEGER"),
        ],
    }
}

pub(super) fn rows(listing: Listing, context: &Context<'_>) -> Result<Vec<Values>> {
    let (commands, identity) = (context.commands, &*context.identity);
    match listing {
        Listing::Databases => databases(commands, identity),
        Listing::Users => users(commands, identity),
        Listing::Grants => grants(commands, identity),
        Listing::Tokens => tokens(commands, identity),
        Listing::Sessions => sessions::rows(context),
        Listing::TransactionCounters => {
            let all = commands.view.shards().system().engine().statistics();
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

fn databases(commands: &Commands, identity: &Identity) -> Result<Vec<Values>> {
    let view = &commands.view;
    let nodes = view.membership().filter(|_| view.is_sharded());
    let mut rows = Vec::new();
    for (database, _) in commands.catalog.visible_to(identity)? {
        let mut row = Values::from_iter([text(&database.name)]);
        if let Some(nodes) = &nodes {
            let shard = database.home.shard;
            let leader = view
                .leadership(shard)
                .leader
                .and_then(|id| nodes.on_node(id));
            row.push(Value::Integer(shard.into()));
            row.push(leader.map_or(Value::Null, |leader| text(&leader.name)));
        }
        rows.push(row);
    }
    Ok(rows)
}

fn users(commands: &Commands, identity: &Identity) -> Result<Vec<Values>> {
    let directory = commands.accounts.directory();
    let users = directory.users_visible_to(identity)?.into_iter();
    let rows = users.map(|user| {
        [
            text(user.name()),
            Value::Integer(user.is_superuser().into()),
        ]
    });
    Ok(rows.map(Values::from_iter).collect())
}

fn grants(commands: &Commands, identity: &Identity) -> Result<Vec<Values>> {
    let databases = commands.catalog.visible_to(identity)?;
    let names = BTreeMap::from_iter(
        databases
            .iter()
            .map(|(one, _)| (one.database_id, &*one.name)),
    );
    let directory = commands.accounts.directory();
    let mut grants = Vec::new();
    for user in directory.users_visible_to(identity)? {
        let grant = |(id, access): (_, Access)| Some([user.name(), names.get(&id)?, access.name()]);
        grants.extend(user.grants().filter_map(grant));
    }
    grants.sort_unstable();
    let rows = grants.iter().map(|grant| grant.map(text));
    Ok(rows.map(Values::from_iter).collect())
}

fn tokens(commands: &Commands, identity: &Identity) -> Result<Vec<Values>> {
    let directory = commands.accounts.directory();
    let users = directory.users_visible_to(identity)?.into_iter();
    let mut tokens = Vec::from_iter(users.flat_map(|user| directory.tokens_of(user)));
    tokens.sort_by_key(|token| (&token.user, &token.created));
    let rows = tokens
        .iter()
        .map(|token| [&*token.id, &token.user, &token.created].map(text));
    Ok(rows.map(Values::from_iter).collect())
}
