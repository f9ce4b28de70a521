//! Describes the shape in which postcard encodes a type, by recording what its `Deserialize` asks for.
//!
//! The crate `serde-reflection` cannot do this here: it needs every nested enum to be named by the caller, although
//! some are private, and it confuses types of the same name, such as two kinds of `Result`.

use std::any::type_name;
use std::collections::BTreeMap;
use std::mem::{replace, take};

use serde::de::value::{Error, U32Deserializer};
use serde::de::{self, Deserialize, DeserializeSeed, Visitor};

type Result<T> = std::result::Result<T, Error>;
type Names = &'static [&'static str];

/// A deserializer that invents values: zeros, `Some`, lists of one element, and each variant of an enum in turn.
#[derive(Default)]
pub(super) struct Tracer {
    /// The shape of the value that is being read. Structs and enums appear in it by name.
    shape: String,
    types: BTreeMap<&'static str, Definition>,
}

#[derive(Default)]
struct Definition {
    /// The shape of each variant that has been read, by its index. A struct counts as one variant.
    variants: BTreeMap<usize, String>,
    variant_count: usize,
    visits: usize,
    is_reported: bool,
}

impl Tracer {
    /// Gives the shape of `T`, having visited every variant of every enum inside it.
    pub fn trace<T: Deserialize<'static>>(&mut self) -> String {
        loop {
            if let Err(error) = T::deserialize(&mut *self) {
                panic!("cannot trace {}: {error}", type_name::<T>());
            }
            let shape = take(&mut self.shape);
            if self.types.values().all(|it| it.visits >= it.variant_count) {
                return shape;
            }
        }
    }

    /// Gives a line for each struct and each variant that has been found since the last call.
    pub fn new_definitions(&mut self) -> String {
        let mut definitions = Vec::new();
        for (path, definition) in &mut self.types {
            if !replace(&mut definition.is_reported, true) {
                let line = |shape| format!("    {}{shape}\n", short_name(path));
                definitions.push(definition.variants.values().map(line).collect::<String>());
            }
        }
        definitions.sort();
        definitions.concat()
    }

    /// Lets `read` read the next variant of `T`, and records the shape as a part of the definition of `T`.
    fn define<T>(
        &mut self,
        variant_count: usize,
        read: impl FnOnce(&mut Self, usize) -> Result<T>,
    ) -> Result<T> {
        let path = type_name::<T>();
        let definition = self.types.entry(path).or_default();
        let index = definition.visits % variant_count;
        definition.variant_count = variant_count;
        definition.visits += 1;
        let outer = take(&mut self.shape) + &short_name(path);
        let value = read(self, index)?;
        let shape = replace(&mut self.shape, outer);
        let definition = self.types.entry(path).or_default();
        definition.variants.insert(index, shape);
        Ok(value)
    }

    /// Reads one field for each of `names`, which are empty in a tuple.
    fn fields<V: Visitor<'static>>(&mut self, names: &[&str], visitor: V) -> Result<V::Value> {
        self.shape += "(";
        let value = visitor.visit_seq(Fields(self, names));
        self.shape += ")";
        value
    }
}

/// Leaves out module paths and lifetimes, so that moving a type does not change its description.
fn short_name(path: &str) -> String {
    let path = path.replace("<'_>", "");
    let parts = path.split_inclusive(['<', '(', '[', ' ']);
    parts.filter_map(|part| part.rsplit("::").next()).collect()
}

macro_rules! primitives {
    ($($method:ident $name:literal $visit:ident($($value:expr)?);)+) => {$(
        fn $method<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
            self.shape += $name;
            visitor.$visit($($value)?)
        }
    )+};
}

impl de::Deserializer<'static> for &mut Tracer {
    type Error = Error;

    primitives! {
        deserialize_unit "()" visit_unit();
        deserialize_bool "bool" visit_bool(false);
        deserialize_u8 "u8" visit_u8(0);
        deserialize_u16 "u16" visit_u16(0);
        deserialize_u32 "u32" visit_u32(0);
        deserialize_u64 "u64" visit_u64(0);
        deserialize_u128 "u128" visit_u128(0);
        deserialize_i32 "i32" visit_i32(0);
        deserialize_i64 "i64" visit_i64(0);
        deserialize_f64 "f64" visit_f64(0.0);
        deserialize_str "str" visit_borrowed_str("");
        deserialize_string "str" visit_borrowed_str("");
        deserialize_bytes "bytes" visit_borrowed_bytes(b"");
        deserialize_byte_buf "bytes" visit_borrowed_bytes(b"");
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'static>> i8 i16 i128 f32 char map identifier ignored_any
    }

    fn deserialize_any<V: Visitor<'static>>(self, _: V) -> Result<V::Value> {
        let message = format!("teach the tracer to read {}", type_name::<V::Value>());
        Err(de::Error::custom(message))
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_option<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        self.shape += "optional ";
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        self.shape += "list of ";
        visitor.visit_seq(Fields(self, &[""]))
    }

    fn deserialize_tuple<V: Visitor<'static>>(self, length: usize, visitor: V) -> Result<V::Value> {
        self.fields(&vec![""; length], visitor)
    }

    fn deserialize_unit_struct<V: Visitor<'static>>(self, _: &str, visitor: V) -> Result<V::Value> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'static>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_tuple_struct<V: Visitor<'static>>(
        self,
        _: &str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_struct<V: Visitor<'static>>(
        self,
        _: &str,
        names: Names,
        visitor: V,
    ) -> Result<V::Value> {
        self.define(1, |tracer, _| tracer.fields(names, visitor))
    }

    fn deserialize_enum<V: Visitor<'static>>(
        self,
        _: &str,
        names: Names,
        visitor: V,
    ) -> Result<V::Value> {
        self.define(names.len(), |tracer, index| {
            tracer.shape += &format!(" {index} {}", names[index]);
            visitor.visit_enum(Variant(tracer, index as u32))
        })
    }
}

/// Holds the names of the fields that have yet to be read.
struct Fields<'a>(&'a mut Tracer, &'a [&'a str]);

impl de::SeqAccess<'static> for Fields<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'static>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>> {
        let Self(tracer, names) = self;
        let Some(name) = names.split_off_first() else {
            return Ok(None);
        };
        if !name.is_empty() {
            tracer.shape += &format!("{name}: ");
        }
        let value = seed.deserialize(&mut **tracer)?;
        if !names.is_empty() {
            tracer.shape += ", ";
        }
        Ok(Some(value))
    }
}

/// Holds the index of the variant to read.
struct Variant<'a>(&'a mut Tracer, u32);

impl de::EnumAccess<'static> for Variant<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<(S::Value, Self)> {
        Ok((seed.deserialize(U32Deserializer::new(self.1))?, self))
    }
}

impl de::VariantAccess<'static> for Variant<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<()> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<S::Value> {
        self.0.shape += ": ";
        seed.deserialize(self.0)
    }

    fn tuple_variant<V: Visitor<'static>>(self, length: usize, visitor: V) -> Result<V::Value> {
        self.0.fields(&vec![""; length], visitor)
    }

    fn struct_variant<V: Visitor<'static>>(self, names: Names, visitor: V) -> Result<V::Value> {
        self.0.fields(names, visitor)
    }
}
