//! A type for each kind of number, so that one cannot be passed for another. Each is stored as a plain `u64`.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// Defines a `u64` that can be compared, printed and stored, and has no arithmetic.
#[macro_export]
macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[serde(transparent)]
        pub struct $name(u64);

        impl From<u64> for $name {
            #[inline]
            fn from(number: u64) -> Self {
                Self(number)
            }
        }

        impl From<$name> for u64 {
            #[inline]
            fn from(number: $name) -> Self {
                number.0
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Debug::fmt(&self.0, formatter)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(&self.0, formatter)
            }
        }

        impl std::fmt::LowerHex for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::LowerHex::fmt(&self.0, formatter)
            }
        }
    };
}

/// Defines an identifier that counts up. Two of one kind are a plain `u64` apart.
macro_rules! counter {
    ($(#[$doc:meta])* $name:ident) => {
        identifier!($(#[$doc])* $name);

        impl $name {
            pub const MIN: Self = Self(0);
            pub const MAX: Self = Self(u64::MAX);

            #[inline]
            pub fn saturating_sub(self, count: u64) -> Self {
                Self(self.0.saturating_sub(count))
            }
        }

        impl std::ops::Add<u64> for $name {
            type Output = Self;

            #[inline]
            fn add(self, count: u64) -> Self {
                Self(self.0 + count)
            }
        }

        impl std::ops::AddAssign<u64> for $name {
            #[inline]
            fn add_assign(&mut self, count: u64) {
                self.0 += count;
            }
        }

        impl std::ops::Sub<u64> for $name {
            type Output = Self;

            #[inline]
            fn sub(self, count: u64) -> Self {
                Self(self.0 - count)
            }
        }

        impl std::ops::Sub for $name {
            type Output = u64;

            #[inline]
            fn sub(self, earlier: Self) -> u64 {
                self.0 - earlier.0
            }
        }
    };
}

counter! {
    /// A Raft term. A single node stays in term 0.
    Term
}

counter! {
    /// The position of an entry in a shard's log.
    LogIndex
}

counter! {
    /// Counts one database's commits. A reader's snapshot is one of these.
    CommitNumber
}

impl LogIndex {
    pub const FIRST: Self = Self(1);

    /// How far this is past `earlier`, or 0 if it is not.
    pub fn ahead_of(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    /// Every index from this one up to `end`, which is left out.
    pub fn up_to(self, end: Self) -> impl DoubleEndedIterator<Item = Self> {
        (self.0..end.0).map(Self)
    }
}

identifier! {
    /// Names a database for its whole life, in whichever shard. Unlike its name, it is never reused.
    DatabaseId
}

identifier! {
    /// Names one shard's copy of a database: its [`DatabaseId`] plus the placement epoch, which rises with each
    /// move. The log and the data files refer to a database by this.
    CopyId
}

identifier! {
    /// A random name for one commit, by which the next commit refers to its parent. A lost commit's
    /// [`CommitNumber`] is used again, but its id is not.
    CommitId
}

identifier! {
    /// A random name for a base file. A database gets a new one with each import and `VACUUM`.
    FileId
}

/// The id of the copy that a database has after `placement_epoch` moves.
pub fn copy_id(database: DatabaseId, placement_epoch: u32) -> CopyId {
    CopyId::from(u64::from(database).wrapping_add(placement_epoch.into()))
}

/// The inverse of [`copy_id`].
pub(crate) fn database_id(copy: CopyId, placement_epoch: u32) -> DatabaseId {
    DatabaseId::from(u64::from(copy).wrapping_sub(placement_epoch.into()))
}

/// A number that threads share, with sequentially consistent loads and stores.
#[derive(Default)]
pub(crate) struct AtomicNumber<N>(AtomicU64, PhantomData<N>);

impl<N: From<u64> + Into<u64>> AtomicNumber<N> {
    pub fn new(number: N) -> Self {
        Self(AtomicU64::new(number.into()), PhantomData)
    }

    #[inline]
    pub fn get(&self) -> N {
        self.0.load(SeqCst).into()
    }

    pub fn set(&self, number: N) {
        self.0.store(number.into(), SeqCst);
    }
}
