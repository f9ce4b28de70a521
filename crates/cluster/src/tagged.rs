//! Explicit tags for the enums that nodes send each other.
//!
//! Serde's derive numbers variants by their position, so inserting one would change what a node of another release
//! reads. [`tagged_enum!`](crate::tagged_enum) makes each variant name its tag and its cluster version instead.

/// Implements `Serialize`, `Deserialize` and [`Versioned`](crate::Versioned) for an enum.
///
/// Each line gives a variant's tag, the variant with a name for each field, and the cluster version that it needs.
/// A value is encoded as its tag and then its fields, in the order given here. A variant that is left out, or a tag
/// that is used twice, does not compile. Never reuse a tag or change a released variant's fields.
#[macro_export]
macro_rules! tagged_enum {
    ($name:ident { $(
        $tag:literal => $variant:ident $(($($item:ident),+))? $({$($field:ident),+})?, since $since:expr;
    )+ }) => {
        impl $crate::Versioned for $name {
            fn since(&self) -> $crate::ClusterVersion {
                match self {$(
                    Self::$variant $(($($item),+))? $({$($field),+})? => {
                        let _ = ($($($item,)+)? $($($field,)+)?);
                        $since
                    }
                )+}
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S>(&self, serializer: S) -> ::std::result::Result<S::Ok, S::Error>
            where
                S: serde::Serializer,
            {
                match self {$(
                    Self::$variant $(($($item),+))? $({$($field),+})? => {
                        let tag: u8 = $tag;
                        let fields = ($($($item,)+)? $($($field,)+)?);
                        serde::Serialize::serialize(&(tag, fields), serializer)
                    }
                )+}
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D>(deserializer: D) -> ::std::result::Result<Self, D::Error>
            where
                D: serde::Deserializer<'de>,
            {
                struct Visitor;

                impl<'de> serde::de::Visitor<'de> for Visitor {
                    type Value = $name;

                    fn expecting(&self, formatter: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                        formatter.write_str(concat!("a tag and the fields of ", stringify!($name)))
                    }

                    #[deny(unreachable_patterns)]
                    fn visit_seq<A>(self, mut parts: A) -> ::std::result::Result<$name, A::Error>
                    where
                        A: serde::de::SeqAccess<'de>,
                    {
                        let invalid = || serde::de::Error::custom(concat!("not a ", stringify!($name)));
                        match parts.next_element::<u8>()? {
                            $(Some($tag) => {
                                let ($($($item,)+)? $($($field,)+)?) =
                                    parts.next_element()?.ok_or_else(invalid)?;
                                Ok($name::$variant $(($($item),+))? $({$($field),+})?)
                            })+
                            _ => Err(invalid()),
                        }
                    }
                }

                deserializer.deserialize_tuple(2, Visitor)
            }
        }
    };
}
