//! The extended protocol: Parse, Bind, Describe, Execute and Close.
//!
//! Drivers send these in batches, and each message looks at those behind it in the buffer. A
//! Describe is answered with the Execute that follows it, so that it can see the values, and an
//! Execute that is the last before a Sync is a transaction by itself.

use dolerite_node::{Scope, TransactionState, Value, sql};

use super::codec::{Decoder, Format};
use super::command::Command;
use super::connection::Connection;
use super::error::{PgError, Result, code, excerpt, utf8};
use super::execute::{Describe, Next, Step};
use super::input::{Body, Frame, tag};
use super::plan::{Action, Outlook, Purpose};
use super::portal::{Portal, Stage};
use super::registry::Prepared;
use super::reply;
use super::typing::PgType;

const STATEMENT: u8 = b'S';
const PORTAL: u8 = b'P';

/// How many messages an Execute examines for a write, which keeps a long batch linear.
const LOOK_AHEAD: usize = 256;

impl Connection {
    pub async fn parse(&mut self, frame: Frame) -> Result<()> {
        let mut body = self.input.body(frame);
        let (name, script) = (body.string()?, utf8(body.string()?)?);
        let count = body.u16()?;
        let (oids, _) = body.bytes(4 * usize::from(count))?.as_chunks::<4>();
        body.end()?;
        if name.is_empty() {
            self.registry.close_statement(name);
        }
        let mut statements = sql::split(script);
        let text = statements.next().unwrap_or(&script[..0]);
        if statements.next().is_some() {
            let message = "cannot insert multiple commands into a prepared statement";
            return Err(PgError::new(code::SYNTAX, message));
        }
        let plan = self
            .planner
            .plan(
                text,
                Purpose::Prepare,
                &mut self.session,
                &self.settings.user,
            )
            .await;
        let plan = self
            .admit(plan)
            .map_err(|error| error.locate(script, text))?;

        let fallback = self
            .settings
            .describes_untyped_as_text()
            .then_some(PgType::Text);
        let decoder = |index: usize| {
            let oid = oids.get(index).map_or(0, |&oid| u32::from_be_bytes(oid));
            match Decoder::for_parameter(oid, plan.parameters.get(index).copied().flatten()) {
                Decoder::Untyped => Decoder::for_parameter(0, fallback),
                typed => typed,
            }
        };
        let statement = Prepared {
            id: self.output.position(),
            decoders: (0..oids.len().max(plan.parameters.len()))
                .map(decoder)
                .collect(),
            shape: plan.shape.clone(),
            frozen: false,
            plan,
        };
        self.registry.add_statement(name, statement)?;
        reply::bare(&mut self.output.bytes, reply::tag::PARSE_COMPLETE);
        Ok(())
    }

    pub fn bind(&mut self, frame: Frame) -> Result<()> {
        let mut body = self.input.body(frame);
        let (name, statement_name) = (body.string()?, body.string()?);
        self.registry.vacate_portal(name, &mut self.session)?;
        let spare = self.registry.spare_portal.take();
        let statement = self.registry.statement(statement_name)?;
        let mut portal = Portal::new(statement.plan.clone(), statement.shape.clone(), spare);
        portal.frozen = statement.frozen;
        portal.origin.0.extend_from_slice(statement_name);
        portal.origin.1 = Some(statement.id);

        read_formats(&mut body, &mut portal.formats)?;
        read_parameters(&mut body, &statement.decoders, &mut portal)?;
        read_formats(&mut body, &mut portal.formats)?;
        body.end()?;
        if let Some(shape) = &portal.shape {
            check_format_count(&portal.formats, shape.width(), "result columns")?;
        }
        self.check_block(&portal.plan)?;
        self.registry.put_portal(name, portal, &mut self.session)?;
        reply::bare(&mut self.output.bytes, reply::tag::BIND_COMPLETE);
        Ok(())
    }

    pub async fn describe(&mut self, frame: Frame) -> Result<()> {
        let (kind, name) = read_target(self.input.body(frame))?;
        if kind == STATEMENT {
            return self.describe_statement(frame);
        }
        let name = name.to_vec();
        // A client that wants its answer sends more, if only a Flush. Waiting for that keeps the
        // types from depending on where the network cut a batch.
        let next = self.peek().await?;
        if next.tag == tag::EXECUTE && self.input.body(next).string()? == name {
            self.input.take(next);
            return self.execute(next, true).await;
        }
        let mut portal = self.registry.take_portal(&name)?;
        let result = Box::pin(self.describe_alone(&mut portal)).await;
        self.return_portal(&name, portal, result)
    }

    fn describe_statement(&mut self, frame: Frame) -> Result<()> {
        let (_, name) = read_target(self.input.body(frame))?;
        let statement = self.registry.statement(name)?;
        statement.frozen = true;
        let out = &mut self.output.bytes;
        reply::message(out, reply::tag::PARAMETER_DESCRIPTION, |out| {
            out.extend((statement.decoders.len() as u16).to_be_bytes());
            out.extend(
                statement
                    .decoders
                    .iter()
                    .flat_map(|decoder| decoder.oid().to_be_bytes()),
            );
        });
        let (plan, mut shape) = (statement.plan.clone(), statement.shape.clone());
        if let Action::Command(Command::Fetch {
            name: cursor,
            skip: false,
            ..
        }) = &plan.action
        {
            shape = self
                .registry
                .find_portal(cursor.as_bytes())
                .and_then(|it| it.shape.clone());
            self.registry.statement(name)?.shape.clone_from(&shape);
        }
        match shape {
            Some(shape) => shape.describe(&[], out),
            None => reply::bare(out, reply::tag::NO_DATA),
        }
        Ok(())
    }

    /// A read may start early to show what its columns hold. A write never does.
    async fn describe_alone(&mut self, portal: &mut Portal) -> Result<()> {
        self.check_block(&portal.plan)?;
        let unknown = portal
            .shape
            .as_ref()
            .is_some_and(|shape| shape.expected.contains(&None));
        if portal.stage == Stage::Bound && unknown && !portal.frozen && !portal.plan.writes {
            let scope = Scope::Batch {
                writes: self.write_is_coming(),
            };
            self.begin_statement();
            self.start(portal, scope, true).await?;
        }
        if let Action::Command(Command::Fetch {
            name, skip: false, ..
        }) = &portal.plan.action
        {
            portal.shape = self
                .registry
                .find_portal(name.as_bytes())
                .and_then(|it| it.shape.clone());
        }
        portal.frozen = true;
        self.send_description(portal, Describe::Always);
        Ok(())
    }

    /// `describe` says that a Describe of the same portal is still to be answered.
    pub async fn execute(&mut self, frame: Frame, describe: bool) -> Result<()> {
        let mut body = self.input.body(frame);
        let name = body.string()?.to_vec();
        let limit = match body.u32()?.cast_signed() {
            ..=0 => u64::MAX,
            limit => limit as u64,
        };
        body.end()?;
        let mut portal = self.registry.take_portal(&name)?;
        let next = match self.input.next_tag() {
            Some(tag::SYNC) => Next::Sync,
            _ => Next::Statements {
                writes: portal.plan.writes || self.write_is_coming(),
            },
        };
        let describe = if describe {
            Describe::Always
        } else {
            Describe::No
        };
        let result = self
            .run(
                &mut portal,
                Step {
                    describe,
                    limit,
                    next,
                },
            )
            .await;
        self.return_portal(&name, portal, result)
    }

    fn return_portal(
        &mut self,
        name: &[u8],
        portal: Box<Portal>,
        result: Result<()>,
    ) -> Result<()> {
        // A DECLARE can take the name of the portal that it ran in.
        if result.is_err() || self.registry.find_portal(name).is_some() {
            self.registry.retire(portal, &mut self.session);
            return result;
        }
        self.registry.put_portal(name, portal, &mut self.session)
    }

    /// Whether a transaction begins here, and the messages already received show that it writes.
    fn write_is_coming(&mut self) -> bool {
        if self.session.state() != TransactionState::Idle {
            return false;
        }
        let outlook = self.input.ahead().take(LOOK_AHEAD).find_map(|frame| {
            let mut body = self.input.body(frame);
            let mut second_string = || body.string().and_then(|_| body.string()).ok();
            match frame.tag {
                tag::SYNC | tag::QUERY => Some(Outlook::Ends),
                tag::PARSE => Outlook::of(sql::split(utf8(second_string()?).ok()?).next()?),
                tag::BIND => self
                    .registry
                    .find_statement(second_string()?)?
                    .plan
                    .outlook(),
                _ => None,
            }
        });
        outlook == Some(Outlook::Writes)
    }

    pub fn close_object(&mut self, frame: Frame) -> Result<()> {
        match read_target(self.input.body(frame))? {
            (STATEMENT, name) => self.registry.close_statement(name),
            (_, name) => self.registry.close_portal(name, &mut self.session),
        }
        reply::bare(&mut self.output.bytes, reply::tag::CLOSE_COMPLETE);
        Ok(())
    }
}

/// What a Describe or a Close is about.
fn read_target(mut body: Body<'_>) -> Result<(u8, &[u8])> {
    let (kind, name) = (body.u8()?, body.string()?);
    body.end()?;
    if kind != STATEMENT && kind != PORTAL {
        let shown = excerpt(&[kind]);
        return Err(PgError::protocol(format!(
            "{shown} is neither a statement nor a portal"
        )));
    }
    Ok((kind, name))
}

fn read_formats(body: &mut Body<'_>, formats: &mut Vec<Format>) -> Result<()> {
    formats.clear();
    for _ in 0..body.u16()? {
        formats.push(Format::from_code(body.u16()?)?);
    }
    Ok(())
}

fn check_format_count(formats: &[Format], count: usize, items: &str) -> Result<()> {
    if formats.len() > 1 && formats.len() != count {
        let message = format!(
            "bind message has {} formats for {count} {items}",
            formats.len()
        );
        return Err(PgError::protocol(message));
    }
    Ok(())
}

fn read_parameters(body: &mut Body<'_>, decoders: &[Decoder], portal: &mut Portal) -> Result<()> {
    let (given, needed) = (usize::from(body.u16()?), decoders.len());
    if given != needed {
        return Err(PgError::protocol(format!(
            "bind message supplies {given} parameters, but the statement requires {needed}"
        )));
    }
    check_format_count(&portal.formats, given, "parameters")?;
    for (index, decoder) in decoders.iter().enumerate() {
        match body.value()? {
            // Parse may declare parameters that the text never uses.
            _ if index >= portal.plan.parameters.len() => {}
            None => portal.parameters.push(Value::Null),
            Some(bytes) => decoder
                .push(
                    bytes,
                    Format::of_item(&portal.formats, index),
                    &mut portal.parameters,
                )
                .map_err(|error| error.context(format!("parameter ${}", index + 1)))?,
        }
    }
    Ok(())
}
