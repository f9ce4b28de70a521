//! The prepared statements and portals that a client keeps, within the limits on both.
//!
//! There is one of each with no name, which the next replaces. Those two are bounded by the size
//! of a message, and count towards no limit.

use std::ops::Range;
use std::sync::Arc;

use dolerite_node::{Limits, MemoryReservation};
use hashbrown::HashMap;

use super::error::{PgError, Result, code, excerpt};
use super::parameters::Signature;
use super::plan::Plan;
use super::portal::Portal;
use super::shape::Shape;
use crate::connection::Guarded;

pub struct Prepared {
    /// A number that no other statement of the connection has, and that grows with each Parse.
    pub id: u64,
    pub plan: Arc<Plan>,
    pub signature: Signature,
    /// The columns as last described. JDBC stops sending Describe, and decodes rows by the last description.
    pub shape: Option<Arc<Shape>>,
    /// Set once the statement itself has been described: pgx and asyncpg never ask for its description again.
    pub is_shape_fixed: bool,
}

impl Prepared {
    /// A portal of this statement, which is called `name`. It has no values yet.
    #[inline]
    pub fn portal(&self, name: &[u8], spare: Option<Box<Portal>>) -> Box<Portal> {
        let mut portal = Portal::new(self.plan.clone(), self.shape.clone(), spare);
        portal.is_shape_fixed = self.is_shape_fixed;
        portal.origin.0.extend_from_slice(name);
        portal.origin.1 = Some(self.id);
        portal.signature = (!self.plan.parameters.is_empty()).then(|| self.signature.clone());
        portal
    }

    fn size(&self) -> usize {
        self.plan.size + self.signature.size()
    }
}

pub struct Registry {
    unnamed_statement: Option<Prepared>,
    statements: HashMap<Box<[u8]>, Prepared>,
    unnamed_portal: Option<Box<Portal>>,
    portals: HashMap<Box<[u8]>, Box<Portal>>,
    /// A closed portal, whose buffers the next one takes over.
    spare_portal: Option<Box<Portal>>,
    /// The size in bytes of everything in the two maps.
    size: usize,
    memory: MemoryReservation,
    unnamed_memory: MemoryReservation,
    max_count: usize,
    max_size: usize,
}

impl Registry {
    pub fn new(limits: &Limits) -> Self {
        Self {
            unnamed_statement: None,
            statements: HashMap::new(),
            unnamed_portal: None,
            portals: HashMap::new(),
            spare_portal: None,
            size: 0,
            memory: limits.engine.memory_reservation(),
            unnamed_memory: limits.engine.memory_reservation(),
            max_count: limits.max_prepared,
            max_size: limits.max_prepared_size,
        }
    }

    /// Gives back the memory of what has been closed, and counts that of the unnamed statement and portal.
    #[inline]
    pub fn update_memory(&mut self) {
        let portal = self.unnamed_portal.as_deref().map_or(0, Portal::size);
        let statement = self.unnamed_statement.as_ref().map_or(0, Prepared::size);
        self.unnamed_memory.resize(portal + statement);
        self.memory.resize(self.size);
    }

    pub fn take_spare_portal(&mut self) -> Option<Box<Portal>> {
        self.spare_portal.take()
    }

    pub fn find_statement(&mut self, name: &[u8]) -> Option<&mut Prepared> {
        match name {
            [] => self.unnamed_statement.as_mut(),
            _ => self.statements.get_mut(name),
        }
    }

    pub fn statement(&mut self, name: &[u8]) -> Result<&mut Prepared> {
        self.find_statement(name).ok_or_else(|| {
            let message = format!("prepared statement {} does not exist", excerpt(name));
            PgError::new(code::UNKNOWN_STATEMENT, message)
        })
    }

    /// The prepared statement that `portal` was bound from, unless that has been closed.
    pub fn origin_of(&mut self, portal: &Portal) -> Option<&mut Prepared> {
        let statement = self.find_statement(&portal.origin.0);
        statement.filter(|statement| Some(statement.id) == portal.origin.1)
    }

    /// Gives the origin of `portal` that portal's new plan, parameters and columns.
    pub fn replace_plan(&mut self, portal: &Portal) {
        // The statement may have been described since the portal was bound.
        let Some(statement) = self
            .origin_of(portal)
            .filter(|it| it.is_shape_fixed == portal.is_shape_fixed)
        else {
            return;
        };
        statement.shape.clone_from(&portal.shape);
        let before = statement.size();
        statement.plan = portal.plan.clone();
        if let Some(signature) = &portal.signature {
            statement.signature = signature.clone();
        }
        let after = statement.size();
        if !portal.origin.0.is_empty() {
            self.size = self.size - before + after;
        }
    }

    pub fn add_statement(&mut self, name: &[u8], statement: Prepared) -> Result<()> {
        if name.is_empty() {
            self.unnamed_statement = Some(statement);
            return Ok(());
        }
        if self.statements.contains_key(name) {
            let message = format!("prepared statement {} already exists", excerpt(name));
            return Err(PgError::new(code::DUPLICATE_STATEMENT, message));
        }
        self.size += name.len() + statement.size();
        self.statements.insert(name.into(), statement);
        self.check_limits()
            .inspect_err(|_| self.close_statement(name))
    }

    pub fn close_statement(&mut self, name: &[u8]) {
        if name.is_empty() {
            self.unnamed_statement = None;
        } else if let Some(statement) = self.statements.remove(name) {
            self.size -= name.len() + statement.size();
        }
    }

    /// Closes the named statements whose ids are in `ids`.
    pub fn close_statements(&mut self, ids: Range<u64>) {
        let closed = self
            .statements
            .extract_if(|_, statement| ids.contains(&statement.id));
        self.size -= closed
            .map(|(name, statement)| name.len() + statement.size())
            .sum::<usize>();
    }

    pub fn find_portal(&self, name: &[u8]) -> Option<&Portal> {
        match name {
            [] => self.unnamed_portal.as_deref(),
            _ => self.portals.get(name).map(|portal| &**portal),
        }
    }

    /// Makes way for a new portal called `name`.
    pub fn vacate_portal(&mut self, name: &[u8], session: &mut Guarded) -> Result<()> {
        if name.is_empty() {
            self.close_portal(name, session);
        } else if self.portals.contains_key(name) {
            let message = format!("cursor {} already exists", excerpt(name));
            return Err(PgError::new(code::DUPLICATE_PORTAL, message));
        }
        Ok(())
    }

    /// Takes a portal out to run it. The portal comes back by `put_portal` or `retire`.
    pub fn take_portal(&mut self, name: &[u8]) -> Result<Box<Portal>> {
        self.remove_portal(name).ok_or_else(|| {
            PgError::new(
                code::UNKNOWN_PORTAL,
                format!("cursor {} does not exist", excerpt(name)),
            )
        })
    }

    fn remove_portal(&mut self, name: &[u8]) -> Option<Box<Portal>> {
        if name.is_empty() {
            return self.unnamed_portal.take();
        }
        let portal = self.portals.remove(name)?;
        self.size -= name.len() + portal.size();
        Some(portal)
    }

    /// Stores `portal` under `name`, which must be vacant.
    pub fn put_portal(
        &mut self,
        name: &[u8],
        portal: Box<Portal>,
        session: &mut Guarded,
    ) -> Result<()> {
        if name.is_empty() {
            self.unnamed_portal = Some(portal);
            return Ok(());
        }
        self.size += name.len() + portal.size();
        self.portals.insert(name.into(), portal);
        self.check_limits()
            .inspect_err(|_| self.close_portal(name, session))
    }

    pub fn retire(&mut self, portal: Box<Portal>, session: &mut Guarded) {
        self.spare_portal = portal.close(session);
    }

    pub fn close_portal(&mut self, name: &[u8], session: &mut Guarded) {
        if let Some(portal) = self.remove_portal(name) {
            self.retire(portal, session);
        }
    }

    pub fn close_portals(&mut self, session: &mut Guarded) {
        self.close_portal(b"", session);
        if !self.portals.is_empty() {
            for (name, portal) in std::mem::take(&mut self.portals) {
                self.size -= name.len() + portal.size();
                portal.close(session);
            }
        }
    }

    fn check_limits(&mut self) -> Result<()> {
        let limit = if self.statements.len() + self.portals.len() > self.max_count {
            format!(
                "{} prepared statements and cursors (--max-prepared)",
                self.max_count
            )
        } else if self.size > self.max_size {
            format!(
                "{} bytes of prepared statements and cursors (--max-prepared-size)",
                self.max_size
            )
        } else {
            return Ok(self.memory.try_resize(self.size)?);
        };
        let message = format!("a connection may keep at most {limit}");
        Err(PgError::new(code::LIMIT_EXCEEDED, message)
            .hint("Close those that are no longer used."))
    }
}
