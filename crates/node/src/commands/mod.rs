//! SQL beyond SQLite's. None of it is valid in SQLite, so reading it here takes nothing away.

mod settings;
mod words;

use std::sync::Arc;

use crate::{Column, Description, Result, Session, Statement, Value, Values, Verb};
use settings::Setting;
use words::Words;

pub(crate) enum Command {
    Set(settings::Assignment),
    ResetAll,
    Show(Setting),
    ShowCommitNumber,
}

impl Command {
    /// `None` if the statement is for SQLite.
    #[inline]
    pub fn parse(statement: &Statement) -> Result<Option<Self>> {
        match statement.verb() {
            Verb::Set | Verb::Show | Verb::Reset => Self::parse_words(statement).map(Some),
            _ => Ok(None),
        }
    }

    fn parse_words(statement: &Statement) -> Result<Self> {
        let mut words = Words::new(statement.sql());
        let command = if words.skip("SET") {
            Self::Set(settings::Assignment::parse(&mut words)?)
        } else if words.skip("RESET") {
            match words.skip("ALL") {
                true => Self::ResetAll,
                false => Self::Set(Setting::parse(&mut words)?.to_default()),
            }
        } else {
            words.expect("SHOW")?;
            match words.skip("commit_number") {
                true => Self::ShowCommitNumber,
                false => Self::Show(Setting::parse(&mut words)?),
            }
        };
        words.expect_end().map(|()| command)
    }

    pub fn description(&self) -> Arc<Description> {
        let columns: &[(&str, &str)] = match self {
            Self::Set(_) | Self::ResetAll => &[],
            Self::Show(setting) => &[(setting.name(), "TEXT")],
            Self::ShowCommitNumber => &[("commit_number", "INTEGER")],
        };
        let column = |(name, declared_type): &(&str, &str)| Column {
            name: (*name).to_owned(),
            declared_type: Some((*declared_type).to_owned()),
        };
        Arc::new(Description {
            columns: columns.iter().map(column).collect(),
            read_only: true,
            ..Description::default()
        })
    }

    pub async fn run(self, session: &mut Session) -> Result<Vec<Values>> {
        let one = |value: Value<'_>| vec![Values::from_iter([value])];
        match self {
            Self::Set(assignment) => assignment.apply(session)?,
            Self::ResetAll => {
                session.lasting_settings = None;
                session.engine.settings = session.engine.default_settings();
            }
            Self::Show(setting) => {
                let shown = setting.show(&session.engine.settings);
                return Ok(one(Value::Text(shown.as_bytes())));
            }
            Self::ShowCommitNumber => {
                let number = session.engine.commit_number().await?;
                return Ok(one(Value::Integer(number as i64)));
            }
        }
        Ok(Vec::new())
    }
}
