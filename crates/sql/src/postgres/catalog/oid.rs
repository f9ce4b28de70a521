//! OIDs. SQLite has none, so an object's OID is a hash of its name, and is the same on every node and in every session.

use foldhash::HashMap;

use crate::Value;

/// PostgreSQL's clients take an object with a lower OID for a part of the system.
const FIRST: u32 = 16384;

/// A hash that ignores case, as SQLite's names do. It is FNV-1a, since it must be the same in every release.
pub(super) fn hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u64 {
    const PRIME: u64 = 0x100_0000_01b3;
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for part in parts {
        for byte in part {
            hash = (hash ^ u64::from(byte.to_ascii_lowercase())).wrapping_mul(PRIME);
        }
        // This hashes a NUL between the parts.
        hash = hash.wrapping_mul(PRIME);
    }
    hash
}

/// The OID of the object with this path of names. Some clients keep an OID in a signed integer, so it has 31 bits.
pub(super) fn of(path: &[&str]) -> u32 {
    in_range(hash(path.iter().map(|name| name.as_bytes())))
}

/// The OID of a user or a database, whose names differ if their case does.
pub(super) fn of_exact(name: &str) -> u32 {
    of(&[&hex::encode(name)])
}

fn in_range(hash: u64) -> u32 {
    FIRST + (hash % u64::from(i32::MAX as u32 - FIRST)) as u32
}

/// An argument or a key as an OID. Clients often write one as a string.
pub(super) fn from_value(value: Value<'_>) -> Option<u32> {
    let real = match value {
        Value::Integer(integer) => return integer.try_into().ok(),
        Value::Real(real) => real,
        _ => value.as_str()?.trim().parse().ok()?,
    };
    (f64::from(real as u32) == real).then_some(real as u32)
}

/// The OIDs of one kind of object, each with the position of the relation that has the object.
#[derive(Default)]
pub(super) struct Oids(HashMap<u32, usize>);

impl Oids {
    /// Of two objects with one hash, the later gets another OID.
    pub fn assign(&mut self, path: &[&str], relation: usize) -> u32 {
        let mut oid = of(path);
        // The count is hashed too, so that many objects of one name do not each try the same OIDs in turn.
        let mut salt = self.0.len();
        while self.0.contains_key(&oid) {
            oid = in_range(hash([&oid.to_le_bytes()[..], salt.to_string().as_bytes()]));
            salt += 1;
        }
        self.insert(oid, relation);
        oid
    }

    pub fn insert(&mut self, oid: u32, relation: usize) {
        self.0.insert(oid, relation);
    }

    pub fn relation(&self, oid: u32) -> Option<usize> {
        self.0.get(&oid).copied()
    }
}

/// Finds positions by the hash of a key. It may find some that have another key.
#[derive(Default)]
pub(super) struct Lookup(Vec<(u64, usize)>);

impl Lookup {
    pub fn new(mut entries: Vec<(u64, usize)>) -> Self {
        entries.sort_unstable();
        entries.dedup();
        Self(entries)
    }

    pub fn find(&self, hash: u64) -> impl Iterator<Item = usize> {
        let later = &self.0[self.0.partition_point(|entry| entry.0 < hash)..];
        (later.iter().take_while(move |entry| entry.0 == hash)).map(|entry| entry.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn objects_with_one_hash_get_different_oids() {
        let mut oids = Oids::default();
        let assigned = Vec::from_iter((0..1000).map(|position| oids.assign(&["t"], position)));
        assert_eq!(assigned[0], of(&["T"]));
        for (position, oid) in assigned.into_iter().enumerate() {
            assert_eq!(oids.relation(oid), Some(position));
            assert!((FIRST..i32::MAX as u32).contains(&oid));
        }
    }
}
