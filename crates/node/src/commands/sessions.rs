//! `SHOW SESSIONS`, `SHOW session_id` and `KILL SESSION`, which know only this node's sessions. A superuser
//! sees and ends them all, and anyone else only their own.

use std::time::Duration;

use super::words::Words;
use crate::clients::Client;
use crate::sql::Kind;
use crate::{Error, ErrorKind, Result, Session, Value, Values};

pub(crate) enum SessionCommand {
    Show,
    ShowOwnId,
    Kill(u64),
}

impl SessionCommand {
    pub(super) fn parse_kill(words: &mut Words<'_>) -> Result<Self> {
        const WHAT: &str = "a session's id, as SHOW SESSIONS gives it";
        words.expect("SESSION")?;
        let id = words.take(&[Kind::Number], WHAT)?;
        let invalid = |_| Error::new(ErrorKind::Syntax, format!("{id:.128} is not {WHAT}"));
        id.parse().map(Self::Kill).map_err(invalid)
    }

    pub fn columns(&self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Kill(_) => &[],
            Self::ShowOwnId => &[("session_id", "INTEGER")],
            Self::Show => &[
                ("id", "INTEGER"),
                ("user", "TEXT"),
                ("database", "TEXT"),
                ("protocol", "TEXT"),
                ("client", "TEXT"),
                ("state", "TEXT"),
                ("state_seconds", "REAL"),
                ("age_seconds", "REAL"),
                ("statement", "TEXT"),
            ],
        }
    }

    pub fn run(self, session: &Session) -> Result<Vec<Values>> {
        let id = match self {
            Self::Show => return Ok(visible_to(session)?.iter().map(row).collect()),
            Self::ShowOwnId => {
                let id = Value::Integer(session.meter.id as i64);
                return Ok(vec![Values::from_iter([id])]);
            }
            Self::Kill(id) => id,
        };
        let clients = visible_to(session)?;
        // Somebody else's session gives the same error as one that does not exist.
        let Some(victim) = clients.iter().find(|client| client.id == id) else {
            let message = format!("there is no session {id} on this node; see SHOW SESSIONS");
            return Err(Error::new(ErrorKind::UndefinedObject, message));
        };
        victim.control.kill();
        let user = victim.activity.identity.user();
        tracing::info!(session = id, user, by = session.user(), "session killed");
        Ok(Vec::new())
    }
}

fn visible_to(session: &Session) -> Result<Vec<Client>> {
    let mut clients = session.node().clients.sessions();
    let directory = session.node().accounts.directory();
    if let Some(user) = directory.restricted_user(&session.identity)? {
        // Not by name, which a user who has been dropped may have had too.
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
        seconds(activity.opened.elapsed()),
        text(activity.statement().as_deref()),
    ])
}
