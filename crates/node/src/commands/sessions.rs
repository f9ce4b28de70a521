//! `SHOW SESSIONS` and `KILL SESSION`, which know only this node's sessions. A superuser
//! sees and ends them all, and anyone else only their own.

use std::time::Duration;

use dolerite_engine::{Error, ErrorKind, Result, Value, Values};

use super::{Columns, Context};
use crate::clients::Client;

pub(super) const COLUMNS: Columns = &[
    ("id", "INTEGER"),
    ("user", "TEXT"),
    ("database", "TEXT"),
    ("protocol", "TEXT"),
    ("client", "TEXT"),
    ("state", "TEXT"),
    ("state_seconds", "REAL"),
    ("age_seconds", "REAL"),
    ("statement", "TEXT"),
];

pub(super) fn rows(context: &Context<'_>) -> Result<Vec<Values>> {
    Ok(visible_to(context)?.iter().map(row).collect())
}

pub(super) fn kill(id: u64, context: &Context<'_>) -> Result<()> {
    let clients = visible_to(context)?;
    // Somebody else's session gives the same error as one that does not exist.
    let Some(victim) = clients.iter().find(|client| client.id == id) else {
        let message = format!("there is no session {id} on this node; see SHOW SESSIONS");
        return Err(Error::new(ErrorKind::UndefinedObject, message));
    };
    victim.control.kill();
    let user = victim.activity.identity.user();
    let by = context.identity.user();
    tracing::info!(session = id, user, by, "session killed");
    Ok(())
}

fn visible_to(context: &Context<'_>) -> Result<Vec<Client>> {
    let mut clients = context.commands.clients.sessions();
    let directory = context.commands.accounts.directory();
    if let Some(user) = directory.restricted_user(context.identity)? {
        // Names are not compared, since a user who has been dropped may have had the same one.
        clients.retain(|client| {
            let owner = directory.restricted_user(&client.activity.identity);
            matches!(owner, Ok(Some(owner)) if std::ptr::eq(owner, user))
        });
    }
    Ok(clients)
}

fn row(Client { id, activity, .. }: &Client) -> Values {
    fn text(text: Option<&str>) -> Value<'_> {
        text.map_or(Value::Null, |text| Value::Text(text.as_bytes()))
    }
    let seconds = |time: Duration| Value::Real(time.as_millis() as f64 / 1000.0);
    Values::from_iter([
        Value::Integer(*id as i64),
        text(Some(activity.identity.user())),
        text(Some(&activity.database)),
        text(Some(activity.protocol())),
        text(activity.client().as_deref()),
        text(Some(activity.state())),
        seconds(activity.time_in_state()),
        seconds(activity.age()),
        text(activity.statement().as_deref()),
    ])
}
