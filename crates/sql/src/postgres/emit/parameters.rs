//! What a statement's text says about the type of each parameter.

use super::{Inferred, Origin, Typed};
use crate::postgres::Type;
use crate::syntax::Span;

/// What is known of a parameter before its statement is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Given {
    #[default]
    Nothing,
    Type(Type),
    /// The parameter stands for a string literal.
    String,
}

/// How much a use of a parameter says. Only its strongest uses count.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Strength {
    #[default]
    Hint,
    Use,
    Cast,
}

#[derive(Clone, Default)]
struct Parameter {
    given: Given,
    strength: Strength,
    inferred: Inferred,
    /// Where it first stands, and whether it stands elsewhere too.
    first: Option<Span>,
    is_repeated: bool,
    /// The translation relies on its being converted to a foreign type as it is bound.
    is_converted: bool,
}

pub struct Parameters(Vec<Parameter>);

impl Parameters {
    pub fn new(count: usize, given: &[Given]) -> Self {
        let given = given
            .iter()
            .copied()
            .chain(std::iter::repeat(Given::Nothing));
        Self(
            given
                .take(count)
                .map(|given| Parameter {
                    given,
                    ..Parameter::default()
                })
                .collect(),
        )
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    fn get(&mut self, number: usize) -> Option<&mut Parameter> {
        self.0.get_mut(number.wrapping_sub(1))
    }

    /// The parameter with this number, standing at `span`.
    pub fn mention(&mut self, number: usize, span: Span) -> Typed {
        let given = self.get(number).map_or(Given::Nothing, |parameter| {
            parameter.is_repeated |= *parameter.first.get_or_insert(span) != span;
            parameter.given
        });
        match given {
            Given::Nothing => Typed {
                origin: Origin::Parameter(number),
                parameters: vec![number],
                ..Typed::new(span, Inferred::Null)
            },
            Given::Type(kind) => Typed {
                origin: Origin::Parameter(number),
                ..Typed::new(span, kind)
            },
            Given::String => Typed {
                origin: Origin::LiftedString(number),
                ..Typed::new(span, Type::Text)
            },
        }
    }

    /// Notes that `value` is used as a `wanted`.
    pub fn note(&mut self, value: &Typed, wanted: Type, strength: Strength) {
        match value.origin {
            Origin::Parameter(number) => self.note_one(number, wanted, strength),
            _ => (value.parameters.iter())
                .for_each(|&number| self.note_one(number, wanted, strength)),
        }
    }

    fn note_one(&mut self, number: usize, wanted: Type, strength: Strength) {
        let Some(parameter) = self.get(number) else {
            return;
        };
        if strength > parameter.strength {
            (parameter.strength, parameter.inferred) = (strength, wanted.into());
        } else if strength == parameter.strength {
            parameter.inferred = match (parameter.inferred, parameter.inferred.or(wanted.into())) {
                // A client would round a large integer to send it as a float.
                (Inferred::Known(earlier), Inferred::Known(Type::Float8))
                    if earlier.is_integer() || wanted.is_integer() =>
                {
                    Type::Numeric.into()
                }
                (_, both) => both,
            };
        }
    }

    /// Has a parameter converted to `wanted` as it is bound.
    pub fn convert(&mut self, number: usize, wanted: Type, strength: Strength) {
        self.note_one(number, wanted, strength);
        if let Some(parameter) = self.get(number) {
            parameter.is_converted |= wanted.is_foreign();
        }
    }

    /// Notes that `value` is stored in, compared with or an alternative to `other`.
    pub fn note_like(&mut self, value: &Typed, other: &Typed, strength: Strength) {
        match other.own {
            // `$1 > 0` does not say that `$1` is whole.
            _ if other.number().is_some() => self.note(value, Type::Numeric, Strength::Hint),
            Inferred::Known(Type::Decimal(_)) => self.note(value, Type::DECIMAL, strength),
            Inferred::Known(wanted) => self.note(value, wanted, strength),
            Inferred::Null | Inferred::Unknown | Inferred::Mixed => {}
        }
    }

    /// A parameter whose uses disagree has no type, so its text is bound as it came.
    pub fn inferred(&self) -> Vec<Option<Type>> {
        self.0
            .iter()
            .map(|parameter| parameter.inferred.known())
            .collect()
    }

    /// The type of `value`, now that all uses of its parameters have been seen.
    pub fn resolve(&self, value: &Typed) -> Inferred {
        value.parameters.iter().fold(value.own, |so_far, number| {
            let found = self.0.get(number.wrapping_sub(1));
            so_far.or(found
                .and_then(|parameter| parameter.inferred.known())
                .into())
        })
    }

    /// The types to translate again with, if one use of a parameter gave it a foreign type that another use has
    /// not seen.
    pub fn settled(&self) -> Option<Vec<Given>> {
        let settled = |parameter: &Parameter| {
            let kind = parameter.inferred.known();
            let is_foreign = parameter.is_converted || kind.is_some_and(Type::is_foreign);
            let kind = match kind {
                // Only a store rounds a value, and its other uses must see it whole.
                Some(Type::Decimal(_)) => Type::DECIMAL,
                kind => kind.unwrap_or(Type::Text),
            };
            // A client's `numeric` that meets a decimal is bound as text, with all its digits.
            let is_open = parameter.given == Given::Nothing
                || parameter.given == Given::Type(Type::Numeric) && kind == Type::DECIMAL;
            (is_open && parameter.is_repeated && is_foreign).then_some(Given::Type(kind))
        };
        let all = self
            .0
            .iter()
            .map(|parameter| settled(parameter).unwrap_or(parameter.given));
        self.0
            .iter()
            .any(|parameter| settled(parameter).is_some())
            .then(|| all.collect())
    }
}
