//! One version of a database's schema, and the ways to find an object in it.

use super::model::{Constraint, Namespace, Relation, Trigger};
use super::oid::{self, Lookup, Oids};
use super::{Host, Memory, load};
use crate::Result;

/// It depends on nothing but the rows of `sqlite_schema` and `sqlite_stat1`, so sessions can share it.
#[derive(Default)]
pub struct Schema {
    pub(super) relations: Vec<Relation>,
    pub(super) relation_oids: Oids,
    pub(super) constraint_oids: Oids,
    pub(super) trigger_oids: Oids,
    pub(super) names: Lookup,
    pub(super) has_temporary_objects: bool,
    /// Roughly the bytes that it takes when it has been loaded.
    pub(super) size: usize,
    memory: Option<Box<Memory>>,
}

impl Schema {
    pub fn load(host: &dyn Host) -> Result<Self> {
        let mut schema = load::load(host)?;
        schema.memory = Some(host.memory());
        schema.reserve(host, schema.size)?;
        Ok(schema)
    }

    /// Counts more memory as the schema's, for as long as anything uses the schema.
    pub(super) fn reserve(&self, host: &dyn Host, bytes: usize) -> Result<()> {
        (self.memory.as_deref()).map_or(Ok(()), |memory| host.reserve(memory, bytes))
    }

    pub(super) fn relation(&self, oid: u32) -> Option<&Relation> {
        Some(&self.relations[self.relation_oids.relation(oid)?])
    }

    pub(super) fn constraint(&self, oid: u32) -> Option<(&Relation, &Constraint)> {
        let table = &self.relations[self.constraint_oids.relation(oid)?];
        Some((table, table.constraints.iter().find(|it| it.oid == oid)?))
    }

    pub(super) fn trigger(&self, oid: u32) -> Option<&Trigger> {
        let table = &self.relations[self.trigger_oids.relation(oid)?];
        table.triggers.iter().find(|trigger| trigger.oid == oid)
    }

    /// The relation that a statement would mean by a name. The index of a key has no name in SQLite, so a table or
    /// another key may have the one that it is shown with.
    pub(super) fn find(&self, namespace: Option<Namespace>, name: &str) -> Option<&Relation> {
        let is_in_path = |found: Namespace| match namespace {
            Some(wanted) => found == wanted,
            None => found != Namespace::Information,
        };
        (self.names.find(oid::hash([name.as_bytes()])))
            .map(|position| &self.relations[position])
            .filter(|it| it.name.eq_ignore_ascii_case(name) && is_in_path(it.namespace))
            .min_by_key(|relation| (!relation.has_rows(), relation.namespace as u8))
    }

    /// Whether the relation's name needs no schema before it.
    pub(super) fn is_visible(&self, relation: &Relation) -> bool {
        match relation.namespace {
            Namespace::Public if !self.has_temporary_objects => true,
            home => (self.find(None, &relation.name)).is_some_and(|found| found.namespace == home),
        }
    }
}
