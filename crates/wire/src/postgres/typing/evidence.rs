//! What is known of an expression's type, and what a statement's text says about each parameter.

use super::PgType;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Type {
    /// No value but NULL, which fits every type.
    #[default]
    Null,
    Known(PgType),
    Unknown,
    /// Values that may not share a type.
    Mixed,
}

impl From<Option<PgType>> for Type {
    fn from(known: Option<PgType>) -> Type {
        known.map_or(Type::Unknown, Type::Known)
    }
}

impl Type {
    pub fn known(self) -> Option<PgType> {
        match self {
            Type::Known(known) => Some(known),
            _ => None,
        }
    }

    /// The type that holds the values of both.
    pub fn or(self, other: Type) -> Type {
        use PgType::*;
        match (self, other) {
            _ if self == other => self,
            (Type::Null, either) | (either, Type::Null) => either,
            (Type::Known(a), Type::Known(b)) => match (a, b) {
                _ if is_number(a) && is_number(b) => Type::Known(widest(a, b)),
                (Text | Varchar, Text | Varchar) => Type::Known(Text),
                (Timestamp | TimestampTz, Timestamp | TimestampTz) => Type::Known(TimestampTz),
                (Json | Jsonb, Json | Jsonb) => Type::Known(Json),
                _ => Type::Mixed,
            },
            _ => Type::Mixed,
        }
    }
}

pub fn is_integer(known: PgType) -> bool {
    matches!(
        known,
        PgType::Bool | PgType::Int2 | PgType::Int4 | PgType::Int8
    )
}

pub fn is_float(known: PgType) -> bool {
    matches!(known, PgType::Float4 | PgType::Float8)
}

fn is_number(known: PgType) -> bool {
    is_integer(known) || is_float(known) || known == PgType::Numeric
}

fn widest(a: PgType, b: PgType) -> PgType {
    if a == PgType::Numeric || b == PgType::Numeric {
        PgType::Numeric
    } else if is_float(a) || is_float(b) {
        PgType::Float8
    } else {
        PgType::Int8
    }
}

/// An expression's type.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Typed {
    /// The type of its values, leaving aside those that come from `parameters`.
    pub own: Type,
    /// The parameters, by number, that can be its value unchanged, as in `coalesce(?1, ?2)`.
    /// Whatever the expression is stored in or compared with tells their type.
    pub parameters: Vec<usize>,
    /// A number written in the SQL. `?1 > 0` does not say that `?1` is whole.
    pub is_number_literal: bool,
}

impl From<Type> for Typed {
    fn from(own: Type) -> Typed {
        Typed {
            own,
            ..Typed::default()
        }
    }
}

impl From<PgType> for Typed {
    fn from(known: PgType) -> Typed {
        Type::Known(known).into()
    }
}

impl Typed {
    pub fn parameter(number: usize) -> Typed {
        Typed {
            parameters: vec![number],
            ..Typed::default()
        }
    }

    /// An expression whose value is that of one of `choices`.
    pub fn any_of(choices: impl IntoIterator<Item = Typed>) -> Typed {
        let mut union = Typed {
            is_number_literal: true,
            ..Typed::default()
        };
        for choice in choices {
            union.own = union.own.or(choice.own);
            union.is_number_literal &= choice.is_number_literal || choice.own == Type::Null;
            union.parameters.extend(choice.parameters);
        }
        union.parameters.sort_unstable();
        union.parameters.dedup();
        union
    }

    /// Its type, if no parameter has a say in it.
    pub fn settled(&self) -> Option<PgType> {
        self.own.known().filter(|_| self.parameters.is_empty())
    }
}

/// How much a use of a parameter says. Only its strongest uses count.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Strength {
    Hint,
    Use,
    Cast,
}

#[derive(Clone)]
pub struct Evidence(Vec<(Strength, Type)>);

impl Evidence {
    pub fn new(parameter_count: usize) -> Evidence {
        Evidence(vec![(Strength::Hint, Type::Null); parameter_count])
    }

    /// Notes that `value` is used as a `wanted`.
    pub fn note(&mut self, value: &Typed, wanted: PgType, strength: Strength) {
        for number in &value.parameters {
            let Some((strongest, so_far)) = self.0.get_mut(number.wrapping_sub(1)) else {
                continue;
            };
            if strength > *strongest {
                (*strongest, *so_far) = (strength, Type::Known(wanted));
            } else if strength == *strongest {
                *so_far = match (*so_far, so_far.or(Type::Known(wanted))) {
                    // A client would round a large integer to send it as a float.
                    (Type::Known(earlier), Type::Known(PgType::Float8))
                        if is_integer(earlier) || is_integer(wanted) =>
                    {
                        Type::Known(PgType::Numeric)
                    }
                    (_, both) => both,
                };
            }
        }
    }

    /// Notes that `value` is stored in, compared with or an alternative to `other`.
    pub fn note_like(&mut self, value: &Typed, other: &Typed, strength: Strength) {
        match other.own {
            Type::Known(_) if other.is_number_literal => {
                self.note(value, PgType::Numeric, Strength::Hint);
            }
            Type::Known(wanted) => self.note(value, wanted, strength),
            Type::Null | Type::Unknown | Type::Mixed => {}
        }
    }

    /// A parameter whose uses disagree has no type, so its text is bound as it came.
    pub fn parameters(&self) -> impl Iterator<Item = Option<PgType>> {
        self.0.iter().map(|(_, found)| found.known())
    }

    /// The type of `value`, now that all uses of its parameters have been seen.
    pub fn resolve(&self, value: &Typed) -> Type {
        value.parameters.iter().fold(value.own, |so_far, number| {
            let found = self.0.get(number.wrapping_sub(1));
            so_far.or(found.and_then(|(_, found)| found.known()).into())
        })
    }
}
