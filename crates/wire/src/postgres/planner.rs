//! Makes plans, and remembers the recent ones, since many drivers send the same text for every execution.
//!
//! Nothing here watches the schema. A plan's first statement carries what its translation read, and the engine refuses
//! it wherever that no longer holds. The planner then [forgets](Planner::forget) all that it remembers.

use std::hash::BuildHasher;
use std::sync::Arc;

use dolerite_node::{Column, ErrorKind, Statement, Value, Values, Verb};
use dolerite_sql::postgres::{
    Context, Given, Inferred, Relations, Type, Zone, parameterize, value,
};
use dolerite_sql::statement::ConnectionCommand::Declare;
use dolerite_sql::statement::{Classification, Requirements};
use dolerite_sql::{Kind, postgres_tokens};
use hashbrown::{HashMap, HashSet};

use super::command::Command;
use super::error::Result;
use super::plan::{Action, Count, Plan, Sql};
use super::schema;
use super::settings::server_version;
use super::shape::Shape;
use crate::connection::Guarded;

/// The memory that a connection spends on caching the plans of statements that are not prepared.
const CACHE_SIZE: usize = 128 << 10;
const SEEN_TEMPLATES: usize = 400;
/// How often a statement is planned again while others keep changing its tables, before its client gets 40001.
pub const MAX_REPLANS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The client is about to rely on the plan's types and on its having no errors, so both must be current.
    Prepare,
    /// The statement runs at once, and may have parameters.
    RunWithParameters,
    RunNow,
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// One statement, or nothing.
    pub text: &'a str,
    pub given: &'a [Given],
    pub zone: &'a Zone,
    pub purpose: Purpose,
}

pub struct Planner {
    user: String,
    recent: HashMap<Box<str>, Arc<Plan>>,
    size: usize,
    relations: Relations,
    /// Hashes of the templates seen lately. A template gets a plan when it comes a second time.
    seen: HashSet<u64>,
}

impl Planner {
    pub fn new(user: String) -> Self {
        Self {
            user,
            recent: HashMap::new(),
            size: 0,
            relations: Relations::default(),
            seen: HashSet::new(),
        }
    }

    /// Call it when a plan has turned out to be stale. It also waits until this node has the new schema.
    pub async fn forget(&mut self, session: &mut Guarded) -> Result<()> {
        self.forget_plans();
        self.relations = Relations::default();
        Box::pin(schema::check(session, Vec::new())).await
    }

    pub fn forget_plans(&mut self) {
        self.recent.clear();
        self.size = 0;
    }

    /// The plan that `text` shares with others once its literals are lifted, and their values. `None` if it is to
    /// run as it is, which is also how a mistake in it is reported in the client's own words.
    pub async fn plan_parameterized(
        &mut self,
        text: &str,
        zone: &Zone,
        session: &mut Guarded,
    ) -> Result<Option<(Arc<Plan>, Values)>> {
        let mut values = Values::new();
        // For a partial index SQLite compiles a template again for each value, so a plan of its own is better.
        let is_new = !self.recent.contains_key(text);
        let Some(template) = is_new.then(|| parameterize(text, &mut values)).flatten() else {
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
        let request = Request {
            text: &template,
            given: &Vec::from_iter(values.iter().map(given)),
            zone,
            purpose: Purpose::RunWithParameters,
        };
        let plan = match self.plan(request, session).await {
            Err(error) if error.is_about_text() => return Ok(None),
            plan => plan?,
        };
        if !matches!(plan.action, Action::Sql(_)) || plan.parameters.len() != values.len() {
            return Ok(None);
        }
        Ok(convert_strings(values, &plan.parameters, zone).map(|values| (plan, values)))
    }

    pub async fn plan(&mut self, request: Request<'_>, session: &mut Guarded) -> Result<Arc<Plan>> {
        if let Some(plan) = self.recent.get(request.text)
            && suits(plan, request)
            && (request.purpose != Purpose::Prepare || is_current(plan, session).await)
        {
            return Ok(plan.clone());
        }
        Box::pin(self.plan_anew(request, session)).await
    }

    async fn plan_anew(
        &mut self,
        request: Request<'_>,
        session: &mut Guarded,
    ) -> Result<Arc<Plan>> {
        let (text, class) = (request.text, Classification::of_postgres(request.text));
        let mut replans = 0..MAX_REPLANS;
        let plan = loop {
            match self.build(request, &class, session).await {
                Err(error) if error.is_stale_plan() && replans.next().is_some() => {
                    self.forget(session).await?
                }
                plan => break Arc::new(plan?.with_source(text, request.given, request.zone)),
            }
        };
        let is_reusable = match &plan.action {
            // With no statement, nothing would show that the plan has gone stale.
            Action::Sql(sql) => !sql.statements.is_empty() && !class.verb().changes_schema(),
            Action::Deferred | Action::Command(Command::Connection(Declare { .. })) => false,
            _ => true,
        };
        if is_reusable && plan.size <= CACHE_SIZE / 4 {
            if self.size + plan.size > CACHE_SIZE {
                self.forget_plans();
            }
            self.size += plan.size;
            self.recent.insert(text.into(), plan.clone());
        }
        Ok(plan)
    }

    async fn build(
        &mut self,
        request: Request<'_>,
        class: &Classification,
        session: &mut Guarded,
    ) -> Result<Plan> {
        let text = request.text;
        if text.is_empty() {
            return Ok(Plan::new(Action::Empty, class));
        }
        if let Some(command) = Command::of(text, class)? {
            let (mut parameters, mut shape) = (Vec::new(), None);
            match &command {
                Command::Show(known) => {
                    shape = Some(Shape::from_names(vec![(known.name.to_owned(), Type::Text)]));
                }
                Command::Connection(Declare { query: text, .. }) => {
                    let query = self
                        .build_sql(Request { text, ..request }, class, session)
                        .await;
                    parameters = query.map_err(|error| error.at(None))?.parameters;
                }
                Command::Calls(calls) => {
                    if let Some(text) = &calls.operands_query() {
                        let query = self
                            .build_sql(Request { text, ..request }, class, session)
                            .await;
                        Plan {
                            parameters,
                            shape,
                            ..
                        } = query.map_err(|error| error.at(None))?;
                    }
                    shape = Some(calls.shape(shape.as_deref())?);
                }
                _ => {}
            }
            return Ok(Plan {
                parameters,
                shape,
                ..Plan::new(Action::Command(command), class)
            });
        }
        if request.purpose != Purpose::RunNow
            && is_definition(class)
            && !postgres_tokens(text).any(|token| token.kind == Kind::Parameter)
        {
            return Ok(Plan::new(Action::Deferred, class));
        }
        self.build_sql(request, class, session).await
    }

    async fn build_sql(
        &mut self,
        request: Request<'_>,
        class: &Classification,
        session: &mut Guarded,
    ) -> Result<Plan> {
        let database = session.database().to_owned();
        let context = Context {
            database: &database,
            user: &self.user,
            server_version: server_version(),
            zone: request.zone,
        };
        let (translation, mut reads) = schema::translate(
            request.text,
            request.given,
            context,
            session,
            &mut self.relations,
        )
        .await?;
        // Later statements run in the first one's transaction, on the schema that it leaves.
        let statements = Vec::from_iter(translation.statements.iter().map(|sql| {
            let (schema, lock) = (std::mem::take(&mut reads), translation.lock);
            Statement::translated(sql, Requirements { schema, lock })
        }));
        let (tag, count) = match (translation.tag, class.verb()) {
            (Some(tag), _) => (tag, Count::Nothing),
            (None, Verb::Select) => (class.tag(), Count::Rows),
            // In PostgreSQL's tag the zero stands for the new row's OID, which tables no longer have.
            (None, Verb::Insert) => ("INSERT 0", Count::Changes),
            (None, Verb::Update | Verb::Delete) => (class.tag(), Count::Changes),
            (None, _) => (class.tag(), Count::Nothing),
        };
        let sql = Sql {
            same_offsets: matches!(&statements[..], [only] if only.sql().len() == request.text.len()),
            is_described: matches!(&statements[..], [only] if needs_description(only, class, request.purpose)),
            statements,
            count,
            needs_session_facts: translation.needs_session_facts,
        };
        let mut writes = sql.statements.iter().any(|one| one.may_write());
        let (mut parameters, mut shape) = (Vec::new(), None);
        if sql.is_described {
            let described = session.describe(&sql.statements[0]).await;
            let description = described.map_err(|error| match translation.syntax_error {
                Some(own)
                    if error.kind() == ErrorKind::Syntax
                        && own.offset() > error.offset()
                        && error.offset().is_some() =>
                {
                    own.into()
                }
                _ => sql.error(error),
            })?;
            parameters = translation.parameters;
            // A server's command has no parameter but a password.
            let unknown = matches!(class.command(), Ok(Some(_))).then_some(Type::Text);
            let hidden = usize::from(sql.needs_session_facts);
            parameters.resize(description.parameters.len().saturating_sub(hidden), unknown);
            shape = shape_of(&description.columns, &translation.columns);
            writes = !description.read_only && !description.is_explain;
        } else if sql.statements.len() > 1 {
            parameters = translation.parameters;
        }
        Ok(Plan {
            parameters,
            shape,
            writes: writes || translation.lock.is_some(),
            tag,
            ..Plan::new(Action::Sql(sql), class)
        })
    }
}

/// Converts the lifted strings that stand for values of other types. Gives `None` if one is not valid.
fn convert_strings(values: Values, types: &[Option<Type>], zone: &Zone) -> Option<Values> {
    let conversions =
        || (values.iter().zip(types)).map(|(value, kind)| (value, value.as_str().zip(*kind)));
    if conversions().all(|(_, conversion)| conversion.is_none()) {
        return Some(values);
    }
    let mut converted = Values::new();
    for (value, conversion) in conversions() {
        match conversion {
            Some((text, kind)) => converted.push(value::parse(text, kind, zone).ok()?.as_value()),
            None => converted.push(value),
        }
    }
    Some(converted)
}

fn suits(plan: &Plan, request: Request<'_>) -> bool {
    let lacks_description =
        matches!(&plan.action, Action::Sql(sql) if !sql.is_described && plan.writes);
    *plan.source.given == *request.given
        && !plan.is_outdated(request.zone)
        && (request.purpose == Purpose::RunNow || !lacks_description)
}

/// Whether the plan still holds. Columns are compared too, since pragmas can change their names.
pub async fn is_current(plan: &Plan, session: &mut Guarded) -> bool {
    let Action::Sql(
        sql @ Sql {
            is_described: true, ..
        },
    ) = &plan.action
    else {
        return true;
    };
    let now = session.describe(&sql.statements[0]).await;
    now.is_ok_and(|now| Shape::matches(plan.shape.as_deref(), &now.columns))
}

/// Whether the statement defines or maintains tables, and so returns no rows.
fn is_definition(class: &Classification) -> bool {
    use Verb::*;
    matches!(
        class.verb(),
        Create | Drop | Alter | Truncate | Analyze | Reindex | Vacuum
    ) && matches!(class.command(), Ok(None))
}

/// `class` is that of the client's text, of which `statement` is the translation.
fn needs_description(statement: &Statement, class: &Classification, purpose: Purpose) -> bool {
    if is_definition(class) || class.verb().is_about_savepoint() {
        return statement.has_parameters();
    }
    // The writer has a connection of its own, so describing a write would compile it a second time.
    purpose != Purpose::RunNow || !statement.verb().changes_rows() || statement.has_returning()
}

/// `inferred` is empty if the translation did not read the statement.
fn shape_of(columns: &Arc<[Column]>, inferred: &[Inferred]) -> Option<Arc<Shape>> {
    let inferred = Some(inferred).filter(|inferred| inferred.len() == columns.len());
    let kind = |(index, column): (usize, &Column)| match inferred.map(|all| all[index]) {
        Some(Inferred::Known(kind)) => Some(kind),
        Some(Inferred::Mixed) => None,
        _ => Type::from_declared(column.declared_type.as_deref()?),
    };
    let types = Vec::from_iter(columns.iter().enumerate().map(kind));
    (!types.is_empty()).then(|| Shape::new(columns.clone(), types))
}
