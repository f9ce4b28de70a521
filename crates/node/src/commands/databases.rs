//! `CREATE DATABASE`, `ALTER DATABASE` and `DROP DATABASE`.

use dolerite_engine::sql::statement::{DatabaseCommand, NewDatabase, Source};
use dolerite_engine::{Error, ErrorKind, Result, sql};

use super::Context;
use super::past::point;

/// PostgreSQL's empty databases, which its tools name as templates.
const EMPTY_TEMPLATES: [&str; 2] = ["template0", "template1"];

pub(super) async fn run(command: &DatabaseCommand, context: Context<'_>) -> Result<()> {
    let catalog = &context.commands.catalog;
    match command {
        DatabaseCommand::Create(new) => create(new, context).await,
        DatabaseCommand::Move { name, shard } => {
            catalog.move_database(context.identity, name, *shard).await
        }
        DatabaseCommand::Drop { name, if_exists } => {
            let in_use = context.engine.database().name();
            match catalog.drop_database(context.identity, name, in_use).await {
                Err(error) if *if_exists && error.kind() == ErrorKind::UnknownDatabase => Ok(()),
                dropped => dropped,
            }
        }
    }
}

async fn create(new: &NewDatabase, context: Context<'_>) -> Result<()> {
    let (catalog, identity) = (&context.commands.catalog, &*context.identity);
    if let Some(owner) = &new.owner {
        check_owner(owner, &context)?;
    }
    let is_empty = |source: &Source| {
        EMPTY_TEMPLATES.contains(&&*source.name)
            && source.as_of.is_none()
            && catalog.placements.existing(&source.name).is_err()
    };
    let created = match &new.source {
        Some(source) if !is_empty(source) => {
            let point = source.as_of.as_ref().map(point).transpose()?;
            let transfers = &context.commands.transfers;
            let branch = transfers.branch(context.engine, identity, &new.name, &source.name, point);
            branch.await
        }
        _ => catalog.create(identity, &new.name, None).await,
    };
    // A stray file of that name gives the same kind of error, although there is no database.
    let exists = |error: &Error| {
        error.kind() == ErrorKind::DuplicateDatabase && catalog.find(identity, &new.name).is_ok()
    };
    match created {
        Err(error) if new.if_missing && exists(&error) => Ok(()),
        created => created,
    }
}

/// A database has no owner, but a superuser has all of an owner's rights, and so has anyone while there are no users.
fn check_owner(owner: &str, context: &Context<'_>) -> Result<()> {
    let accounts = &context.commands.accounts;
    accounts.require_superuser(context.identity, "create databases")?;
    let directory = accounts.directory();
    let users = directory.users_visible_to(context.identity)?;
    if users.is_empty() || (users.iter()).any(|user| user.name() == owner && user.is_superuser()) {
        return Ok(());
    }
    let message = format!("OWNER must be a superuser, which \"{owner:.64}\" is not");
    let hint = "Leave OWNER out, and then run GRANT ALL ON DATABASE … TO the user.";
    Err(sql::Error::unsupported(message).with_hint(hint).into())
}
