//! Sets of characters, as a regular expression's brackets and escapes name them.

use std::sync::LazyLock;

use super::like::{lower, upper};

/// Ranges in order, which do not touch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Class(Vec<(char, char)>);

static LETTERS: LazyLock<Class> =
    LazyLock::new(|| Class::of(|c| c.is_alphabetic() || is_foreign_digit(c)));
static LOWER: LazyLock<Class> = LazyLock::new(|| Class::of(char::is_lowercase));
static UPPER: LazyLock<Class> = LazyLock::new(|| Class::of(char::is_uppercase));
static CASED: LazyLock<Vec<char>> =
    LazyLock::new(|| Vec::from_iter(('\0'..'\u{1f000}').filter(|&c| lower(c) != upper(c))));

/// PostgreSQL counts other scripts' digits as letters. Unicode puts them in tens, from U+0660 to the Vai script.
fn is_foreign_digit(char: char) -> bool {
    char.is_numeric() && matches!(char, '\u{660}'..='\u{1c59}' | '\u{ff10}'..='\u{ff19}')
}

pub fn is_alphanumeric(char: char) -> bool {
    char.is_alphabetic() || char.is_ascii_digit() || is_foreign_digit(char)
}

impl Class {
    pub fn new(ranges: impl IntoIterator<Item = (char, char)>) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 as u32 <= kept.1 as u32 + 1;
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self(ranges)
    }

    fn of(test: fn(char) -> bool) -> Self {
        let mut ranges: Vec<(char, char)> = Vec::new();
        for char in ('\0'..'\u{40000}').filter(|&char| test(char)) {
            match ranges.last_mut() {
                Some((_, last)) if *last as u32 + 1 == char as u32 => *last = char,
                _ => ranges.push((char, char)),
            }
        }
        Self(ranges)
    }

    pub fn one(char: char) -> Self {
        Self(vec![(char, char)])
    }

    pub fn all() -> Self {
        Self(vec![('\0', char::MAX)])
    }

    /// The class of `[:name:]`.
    pub fn named(name: &str) -> Option<Self> {
        let digits = Self::new([('0', '9')]);
        let blanks = [
            ('\t', '\t'),
            (' ', ' '),
            ('\u{1680}', '\u{1680}'),
            ('\u{2000}', '\u{2006}'),
            ('\u{2008}', '\u{200a}'),
            ('\u{205f}', '\u{205f}'),
            ('\u{3000}', '\u{3000}'),
        ];
        let controls = Self::new([('\0', '\x1f'), ('\x7f', '\u{9f}')]);
        Some(match name {
            "alpha" => LETTERS.clone(),
            "alnum" => LETTERS.union(&digits),
            "word" => LETTERS.union(&digits).union(&Self::one('_')),
            "lower" => LOWER.clone(),
            "upper" => UPPER.clone(),
            "digit" => digits,
            "xdigit" => Self::new([('0', '9'), ('A', 'F'), ('a', 'f')]),
            "ascii" => Self::new([('\0', '\x7f')]),
            "blank" => Self::new([('\t', '\t'), (' ', ' ')]),
            "space" => {
                Self::new(blanks).union(&Self::new([('\n', '\r'), ('\u{2028}', '\u{2029}')]))
            }
            "cntrl" => controls,
            "print" => controls.negated(),
            "graph" => controls.union(&Self::named("space")?).negated(),
            "punct" => (Self::named("graph")?.negated())
                .union(&Self::named("alnum")?)
                .negated(),
            _ => return None,
        })
    }

    pub fn ranges(&self) -> &[(char, char)] {
        &self.0
    }

    pub fn contains(&self, char: char) -> bool {
        let index = self.0.partition_point(|range| range.1 < char);
        self.0.get(index).is_some_and(|range| range.0 <= char)
    }

    pub fn union(&self, other: &Self) -> Self {
        Self::new(self.0.iter().chain(&other.0).copied())
    }

    pub fn negated(&self) -> Self {
        let mut gaps = Vec::new();
        let mut start = Some('\0');
        for &(first, last) in &self.0 {
            gaps.extend(start.and_then(|start| Some((start, (start..first).next_back()?))));
            start = (last..=char::MAX).nth(1);
        }
        gaps.extend(start.map(|start| (start, char::MAX)));
        Self(gaps)
    }

    /// The class with both cases of each of its letters.
    pub fn folded(&self) -> Self {
        let cased = self.0.iter().flat_map(|&(first, last)| {
            let from = CASED.partition_point(|&char| char < first);
            CASED[from..].iter().take_while(move |&&char| char <= last)
        });
        let cases = cased.flat_map(|&char| [lower(char), upper(char)]);
        Self::new(self.0.iter().copied().chain(cases.map(|char| (char, char))))
    }
}
