//! Builds the rewritten text in one pass, although a cast is seen only after its operand.

use std::cmp::Reverse;

use crate::postgres::typing::PgType;

/// Marks stand where a function's name would, in the text that types are inferred from. No real
/// function has such a name.
pub const SERIES_MARK: &str = "\"::series\"";

pub fn mark(target: PgType) -> String {
    format!("\"::{}\"", target)
}

pub fn marked_type(function: &str) -> Option<PgType> {
    let name = function.strip_prefix("\"::")?.strip_suffix('"')?;
    PgType::from_name(name, &[]).map(|known| {
        if known == PgType::DECIMAL {
            PgType::Numeric
        } else {
            known
        }
    })
}

#[derive(Default)]
pub struct Output {
    text: String,
    /// What belongs before an offset of `text`. Inserting at once would be quadratic in the nesting.
    prefixes: Vec<(usize, Box<str>)>,
}

impl Output {
    pub fn position(&self) -> usize {
        self.text.len()
    }

    /// Appends what followed in the client's own text.
    pub fn copy(&mut self, piece: &str) {
        self.text.push_str(piece);
    }

    /// Appends a piece whose first token must not run into the one before it.
    pub fn push(&mut self, piece: &str) {
        join(&mut self.text, piece);
    }

    /// Drops the text from `start` on, which must not have been wrapped.
    pub fn truncate(&mut self, start: usize) {
        self.text.truncate(start);
    }

    /// Encloses the text from `start` on.
    pub fn wrap(&mut self, start: usize, prefix: &str, suffix: &str) {
        self.prefixes.push((start, prefix.into()));
        self.push(suffix);
    }

    pub fn finish(self) -> String {
        let mut prefixes: Vec<_> = self.prefixes.iter().enumerate().collect();
        // Of two that start together, the later encloses the earlier.
        prefixes.sort_unstable_by_key(|&(order, &(start, _))| (start, Reverse(order)));
        let mut whole = String::with_capacity(self.text.len());
        let mut copied = 0;
        for (_, (start, prefix)) in prefixes {
            whole.push_str(&self.text[copied..*start]);
            join(&mut whole, prefix);
            copied = *start;
        }
        whole + &self.text[copied..]
    }
}

fn join(text: &mut String, piece: &str) {
    let may_merge = |c: char| c.is_ascii_alphanumeric() || !c.is_ascii() || "_$'\".".contains(c);
    if text.ends_with(may_merge) && piece.starts_with(may_merge) {
        text.push(' ');
    }
    text.push_str(piece);
}
