//! What a statement's text means: who runs it, the types that go in and out, and its command tag.
//!
//! Many drivers send the same text for every execution, so a connection remembers its recent plans
//! for as long as the schema that they were made for lasts.

use std::hash::BuildHasher;
use std::sync::Arc;

use dolerite_node::sql::{self, Kind};
use dolerite_node::{Description, Error, ErrorKind, SchemaVersion, Statement, Value, Values, Verb};
use dolerite_sql::postgres::{
    Context, Given, Inferred, Relations, Type, Zone, parameterize, value,
};
use dolerite_sql::statement::ConnectionCommand::Declare;
use dolerite_sql::statement::{Classification, Requirements};
use hashbrown::{HashMap, HashSet};

use super::command::Command;
use super::error::{PgError, Result};
use super::schema;
use super::settings::server_version;
use super::shape::Shape;
use crate::connection::Guarded;

/// The memory that a connection spends on caching the plans of statements that are not prepared.
const CACHE_SIZE: usize = 64 << 10;
const SEEN_TEMPLATES: usize = 400;

pub struct Plan {
    pub action: Action,
    /// The inferred type of each parameter that the text uses.
    pub parameters: Vec<Option<Type>>,
    /// The result's columns, or `None` if the statement returns no rows.
    pub shape: Option<Arc<Shape>>,
    pub writes: bool,
    /// What the translation was told of the parameters, and its time zone.
    inputs: (Vec<Given>, String),
    /// The command tag, without its count.
    pub tag: &'static str,
    /// Roughly the memory that the plan takes.
    pub size: usize,
}

pub enum Action {
    Empty,
    Sql(Sql),
    Command(Command),
}

/// SQL for the engine.
pub struct Sql {
    /// There is nearly always one statement. If there are more, the last gives the result.
    pub statements: Vec<Statement>,
    pub tag: String,
    pub count: Count,
    /// The statement has a last parameter that the client does not know of.
    pub needs_session_facts: bool,
    description: Option<Arc<Description>>,
    /// Whether the SQL was not rewritten, so that an error's offset also holds for the client's text.
    same_offsets: bool,
}

/// The number that ends a command tag.
#[derive(Clone, Copy, PartialEq)]
pub enum Count {
    Rows,
    Changes,
    Nothing,
}

impl Sql {
    /// Whether the columns that SQLite reports are a result. For `ALTER TABLE` it reports those of the
    /// queries that check the table's rows.
    pub fn is_described(&self) -> bool {
        self.description.is_some()
    }

    pub fn error(&self, error: Error) -> PgError {
        let offset = error.offset().filter(|_| self.same_offsets);
        PgError::from(error).at(offset)
    }
}

impl Plan {
    fn new(text: &str, action: Action, shape: Option<Arc<Shape>>) -> Self {
        let columns = shape.iter().flat_map(|shape| shape.columns.iter());
        let size = size_of::<Self>()
            + 2 * text.len()
            + columns
                .map(|column| 32 + 2 * column.name.len())
                .sum::<usize>();
        Self {
            action,
            parameters: Vec::new(),
            shape,
            writes: false,
            inputs: Default::default(),
            tag: "",
            size,
        }
    }

    pub fn of_piece(text: &str) -> Arc<Self> {
        let piece = Action::Command(Command::Piece(text.to_owned()));
        Arc::new(Self::new(text, piece, None))
    }

    /// What the client has said about the parameters' types.
    pub fn given(&self) -> &[Given] {
        &self.inputs.0
    }

    pub fn ends_transaction(&self) -> bool {
        matches!(
            self.action,
            Action::Command(Command::Commit | Command::Rollback)
        )
    }

    /// Whether the statement may run in a block that has failed.
    pub fn may_run_in_failed_block(&self) -> bool {
        match &self.action {
            Action::Sql(sql) => sql
                .statements
                .iter()
                .any(|only| only.verb() == Verb::RollbackTo),
            Action::Empty | Action::Command(Command::Piece(_)) => true,
            _ => self.ends_transaction(),
        }
    }

    pub fn lookahead(&self) -> Option<Lookahead> {
        match self.writes {
            true => Some(Lookahead::Writes),
            false => self.ends_transaction().then_some(Lookahead::Ends),
        }
    }
}

/// What a statement yet to come means for a transaction that is about to begin. One that will
/// write does best to queue for the write lock now, since then no other commit can overtake it.
#[derive(Clone, Copy, PartialEq)]
pub enum Lookahead {
    Writes,
    Ends,
}

impl Lookahead {
    /// Judges by the text alone: the tables that it names may not exist yet.
    pub fn of(text: &str) -> Option<Self> {
        let class = Classification::of(text);
        match class.verb() {
            Verb::Commit | Verb::Rollback => Some(Self::Ends),
            _ => class.may_write().then_some(Self::Writes),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The statement is being prepared, so its errors must be reported before it runs.
    Prepare,
    RunNow,
}

pub struct Planner {
    user: String,
    recent: HashMap<Box<str>, Arc<Plan>>,
    size: usize,
    relations: (SchemaVersion, Relations),
    /// Hashes of the templates seen lately. A template gets a plan when it comes a second time.
    seen: HashSet<u64>,
}

impl Planner {
    pub fn new(user: String) -> Self {
        Self {
            user,
            recent: HashMap::new(),
            size: 0,
            relations: Default::default(),
            seen: HashSet::new(),
        }
    }

    /// The plan that `text` shares with others once its literals are lifted into `values`. `None` if it is to
    /// run as it is, which is also how a mistake in it is reported in the client's own words.
    pub async fn plan_parameterized(
        &mut self,
        text: &str,
        values: &mut Values,
        zone: &Zone,
        session: &mut Guarded,
    ) -> Result<Option<Arc<Plan>>> {
        // For a partial index SQLite compiles a template again for each value, so a plan of its own is better.
        let is_new = !self.recent.contains_key(text);
        let Some(template) = is_new.then(|| parameterize(text, values)).flatten() else {
            return Ok(None);
        };
        if self.seen.len() == SEEN_TEMPLATES {
            self.seen.clear();
        }
        if self.seen.insert(self.seen.hasher().hash_one(&template)) {
            return Ok(None);
        }
        let given = |value| match value {
            Value::Text(_) => Given::String,
            _ => Given::Type(Type::Int8),
        };
        let given = Vec::from_iter(values.iter().map(given));
        let plan = match self
            .plan(&template, &given, zone, Purpose::Prepare, session)
            .await
        {
            Err(error) if error.is_about_text() => return Ok(None),
            plan => plan?,
        };
        let is_sql = matches!(plan.action, Action::Sql(_)) && plan.parameters.len() == values.len();
        Ok((is_sql && convert_strings(values, &plan.parameters, zone).is_some()).then_some(plan))
    }

    /// Plans `text`, which is one statement or empty.
    pub async fn plan(
        &mut self,
        text: &str,
        given: &[Given],
        zone: &Zone,
        purpose: Purpose,
        session: &mut Guarded,
    ) -> Result<Arc<Plan>> {
        if let Some(plan) = self.recent.get(text)
            && (plan.inputs.0 == given && plan.inputs.1 == zone.name())
            && is_current(plan, session).await
        {
            return Ok(plan.clone());
        }
        let database = session.database().to_owned();
        let context = Context {
            database: &database,
            user: &self.user,
            server_version: &server_version(),
            zone,
        };
        let plan = Box::pin(build(
            text,
            given,
            purpose,
            session,
            &mut self.relations,
            context,
        ))
        .await?;
        let plan = Arc::new(Plan {
            inputs: (given.to_vec(), zone.name().to_owned()),
            ..plan
        });
        // A plan that depends on the schema needs a description, which shows when the plan has gone stale.
        let is_reusable = match &plan.action {
            Action::Sql(sql) => sql.is_described(),
            action => !matches!(action, Action::Command(Command::Connection(Declare { .. }))),
        };
        if is_reusable && plan.size <= CACHE_SIZE / 4 {
            if self.size + plan.size > CACHE_SIZE {
                self.recent.clear();
                self.size = 0;
            }
            self.size += plan.size;
            self.recent.insert(text.into(), plan.clone());
        }
        Ok(plan)
    }
}

/// Converts the lifted strings that stand for values of other types. Gives `None` if one is not valid.
fn convert_strings(values: &mut Values, types: &[Option<Type>], zone: &Zone) -> Option<()> {
    let conversions = || {
        values
            .iter()
            .zip(types)
            .map(|(value, kind)| (value, value.as_str().zip(*kind)))
    };
    if conversions().any(|(_, conversion)| conversion.is_some()) {
        let mut converted = Values::new();
        for (value, conversion) in conversions() {
            match conversion {
                Some((text, kind)) => {
                    converted.push(value::parse(text, kind, zone).ok()?.as_value())
                }
                None => converted.push(value),
            }
        }
        *values = converted;
    }
    Some(())
}

async fn is_current(plan: &Plan, session: &mut Guarded) -> bool {
    let Action::Sql(Sql {
        statements,
        description: Some(then),
        ..
    }) = &plan.action
    else {
        return true;
    };
    let now = session.describe(&statements[0]).await;
    now.is_ok_and(|now| now.schema == then.schema && now.columns == then.columns)
}

async fn build(
    text: &str,
    given: &[Given],
    purpose: Purpose,
    session: &mut Guarded,
    relations: &mut (SchemaVersion, Relations),
    context: Context<'_>,
) -> Result<Plan> {
    if text.is_empty() {
        return Ok(Plan::new(text, Action::Empty, None));
    }
    let class = Classification::of(text);
    if let Some(command) = Command::of(text, &class)? {
        let (mut parameters, mut shape) = (Vec::new(), None);
        match &command {
            Command::Show(known) => {
                shape = Some(Shape::from_names(vec![(known.name.to_owned(), Type::Text)]));
            }
            Command::Connection(Declare { query, .. }) => {
                let query = build_sql(query, given, purpose, session, relations, context).await;
                parameters = query.map_err(|error| error.at(None))?.parameters;
            }
            Command::Calls(calls) => {
                if let Some(query) = calls.operands_query() {
                    let query =
                        build_sql(&query, given, purpose, session, relations, context).await;
                    Plan {
                        parameters,
                        shape,
                        ..
                    } = query.map_err(|error| error.at(None))?;
                }
                shape = Some(calls.shape(shape.as_deref()));
            }
            _ => {}
        }
        return Ok(Plan {
            parameters,
            writes: class.may_write(),
            tag: class.tag(),
            ..Plan::new(text, Action::Command(command), shape)
        });
    }
    build_sql(text, given, purpose, session, relations, context).await
}

async fn build_sql(
    text: &str,
    given: &[Given],
    purpose: Purpose,
    session: &mut Guarded,
    relations: &mut (SchemaVersion, Relations),
    context: Context<'_>,
) -> Result<Plan> {
    let version = session.describe(&Statement::new("SELECT 1")).await?.schema;
    if version != relations.0 {
        *relations = (version, Relations::default());
    }
    let rewritten = schema::translate(text, given, context, session, &mut relations.1).await?;
    let requirements = || Requirements {
        lock: rewritten.lock,
        ..Requirements::default()
    };
    let statements = Vec::from_iter(
        rewritten
            .statements
            .iter()
            .map(|sql| Statement::translated(sql, requirements())),
    );
    let (tag, count) = match (rewritten.tag, statements.last()) {
        (None, Some(last)) => command_tag(last),
        (tag, _) => (tag.unwrap_or_default().to_owned(), Count::Nothing),
    };
    let same_offsets = matches!(&statements[..], [only] if only.sql().len() == text.len());
    let mut sql = Sql {
        statements,
        tag,
        count,
        needs_session_facts: rewritten.needs_session_facts,
        description: None,
        same_offsets,
    };
    let mut writes = sql.statements.iter().any(|one| one.may_write());
    let (mut parameters, mut shape) = (Vec::new(), None);
    if let [only] = &sql.statements[..]
        && needs_description(only, purpose)
    {
        let description =
            session
                .describe(only)
                .await
                .map_err(|error| match rewritten.syntax_error {
                    Some(own)
                        if error.kind() == ErrorKind::Syntax
                            && own.offset() > error.offset()
                            && error.offset().is_some() =>
                    {
                        own.into()
                    }
                    _ => sql.error(error),
                })?;
        let is_bound = rewritten.columns.len() == description.columns.len();
        let kind = |(index, column): (usize, &dolerite_node::Column)| match is_bound
            .then(|| rewritten.columns[index])
        {
            Some(Inferred::Known(kind)) => Some(kind),
            Some(Inferred::Mixed) => None,
            _ => Type::from_declared(column.declared_type.as_deref()?),
        };
        let types = Vec::from_iter(description.columns.iter().enumerate().map(kind));
        parameters = rewritten.parameters;
        if !sql.needs_session_facts {
            parameters.resize(description.parameters.len(), None);
        }
        if matches!(sql.tag.as_str(), "CREATE USER" | "ALTER USER") {
            // Only the password can be a parameter.
            parameters.fill(Some(Type::Text));
        }
        shape = (!types.is_empty()).then(|| Shape::new(description.columns.clone(), types));
        writes = !description.read_only && !description.is_explain;
        sql.description = Some(description);
    }
    Ok(Plan {
        parameters,
        writes,
        ..Plan::new(text, Action::Sql(sql), shape)
    })
}

fn needs_description(statement: &Statement, purpose: Purpose) -> bool {
    use Verb::*;
    let mut tokens = sql::tokens(statement.sql());
    match statement.verb() {
        // CREATE TOKEN gives a row.
        Create if tokens.clone().nth(1).is_some_and(|word| word.is("TOKEN")) => true,
        // Drivers prepare a whole batch before they run any of it, so `DROP TABLE t` and
        // `CREATE TABLE t` must both get past Parse, as they do in PostgreSQL.
        Create | Drop | Alter | Analyze | Reindex | Vacuum | Savepoint | Release | RollbackTo => {
            tokens.any(|token| token.kind == Kind::Parameter)
        }
        // The writer has a connection of its own, so describing would compile it a second time.
        Insert | Update | Delete if purpose == Purpose::RunNow => {
            tokens.any(|token| token.is("RETURNING"))
        }
        _ => true,
    }
}

fn command_tag(statement: &Statement) -> (String, Count) {
    let mut words = sql::tokens(statement.sql()).map(|token| token.text.to_ascii_uppercase());
    match statement.verb() {
        Verb::Select => ("SELECT".into(), Count::Rows),
        // In PostgreSQL's tag the zero stands for the new row's OID, which tables no longer have.
        Verb::Insert => ("INSERT 0".into(), Count::Changes),
        Verb::Update => ("UPDATE".into(), Count::Changes),
        Verb::Delete => ("DELETE".into(), Count::Changes),
        Verb::Create | Verb::Drop | Verb::Alter => {
            let adjectives = ["TEMP", "TEMPORARY", "UNIQUE", "VIRTUAL"];
            let words = words.filter(|word| !adjectives.contains(&word.as_str()));
            (words.take(2).collect::<Vec<_>>().join(" "), Count::Nothing)
        }
        _ => (words.next().unwrap_or_default(), Count::Nothing),
    }
}
