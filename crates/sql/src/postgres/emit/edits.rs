//! A statement's text with some of its spans replaced.
//!
//! Spans come from the syntax tree, so two of them are nested or apart. An inner span must be replaced before the
//! span around it, which then takes in the inner one's text.

use std::collections::BTreeMap;

use crate::syntax::{Span, too_complex};
use crate::{Code, Error, Result};

/// Rules may repeat an operand, and so nested ones could double the text at every level.
const MOST_GROWTH: usize = 16;
const ALWAYS_ALLOWED: usize = 1 << 20;
/// Each rule copies its operands, so nested ones copy a long operand once for each level.
const MOST_COPIES: usize = 16;

pub struct Edits<'a> {
    source: &'a str,
    /// The end and the new text of each replaced span, by its start.
    replaced: BTreeMap<usize, (usize, String)>,
    /// The texts of the spans that lie past the end of the source, one byte for each.
    placeholders: Vec<String>,
    size: usize,
    /// The size of all the replacements so far, with those that others have taken in.
    written: usize,
    failure: Option<Error>,
}

/// The edits that a span had at one time.
pub struct Saved(Span, Vec<(usize, (usize, String))>);

impl<'a> Edits<'a> {
    pub fn new(source: &'a str) -> Self {
        Self {
            source,
            replaced: BTreeMap::new(),
            placeholders: Vec::new(),
            size: 0,
            written: 0,
            failure: None,
        }
    }

    pub fn source(&self, span: Span) -> &'a str {
        self.source.get(span.start..span.end).unwrap_or_default()
    }

    pub fn source_length(&self) -> usize {
        self.source.len()
    }

    pub fn is_changed(&self, span: Span) -> bool {
        self.replaced.range(span.start..span.end).next().is_some()
    }

    pub fn placeholder(&mut self, text: String) -> Span {
        let start = self.source.len() + self.placeholders.len();
        self.placeholders.push(text);
        Span {
            start,
            end: start + 1,
        }
    }

    pub fn text(&self, span: Span) -> String {
        let placeholder = span
            .start
            .checked_sub(self.source.len())
            .and_then(|index| self.placeholders.get(index));
        if let Some(text) = placeholder.filter(|_| span.end > span.start && !self.is_changed(span))
        {
            return text.clone();
        }
        let (mut text, mut copied) = (String::with_capacity(span.end - span.start), span.start);
        for (&start, (end, new)) in self.replaced.range(span.start..span.end) {
            append(
                &mut text,
                self.source(Span {
                    start: copied,
                    end: start,
                }),
            );
            append(&mut text, new);
            copied = *end;
        }
        append(
            &mut text,
            self.source(Span {
                start: copied,
                ..span
            }),
        );
        text
    }

    pub fn replace(&mut self, span: Span, new: String) {
        self.remove(span);
        let before = self.replaced.range(..span.start).next_back();
        if before.is_some_and(|(_, (end, _))| *end > span.start) {
            return self.fail(translated_twice);
        }
        let most = ALWAYS_ALLOWED + MOST_GROWTH * self.source.len();
        self.written += new.len();
        if self.size + new.len() > most || self.written > MOST_COPIES * most {
            return self.fail(too_complex);
        }
        self.size += new.len();
        self.replaced.insert(span.start, (span.end, new));
    }

    fn remove(&mut self, span: Span) {
        while let Some((&start, _)) = self.replaced.range(span.start..span.end).next() {
            let (end, old) = self.replaced.remove(&start).unwrap_or_default();
            self.size -= old.len();
            if end > span.end {
                self.fail(translated_twice);
            }
        }
    }

    #[cold]
    fn fail(&mut self, error: fn() -> Error) {
        self.failure.get_or_insert_with(error);
    }

    /// Fails if any replacement has.
    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub fn save(&self, span: Span) -> Saved {
        let inside = self.replaced.range(span.start..span.end);
        Saved(
            span,
            inside.map(|(start, edit)| (*start, edit.clone())).collect(),
        )
    }

    pub fn restore(&mut self, Saved(span, edits): &Saved) {
        self.remove(*span);
        for (start, (end, new)) in edits {
            self.replace(
                Span {
                    start: *start,
                    end: *end,
                },
                new.clone(),
            );
        }
    }
}

fn translated_twice() -> Error {
    Error::new(
        Code::Internal,
        "a part of the statement was translated twice",
    )
}

/// Appends a piece whose first token must not run into the one before it.
fn append(text: &mut String, piece: &str) {
    let is_word = |c: char| c.is_ascii_alphanumeric() || !c.is_ascii() || "_$?'\"`".contains(c);
    if text.ends_with(is_word) && piece.starts_with(is_word)
        || text.ends_with('-') && piece.starts_with('-')
    {
        text.push(' ');
    }
    text.push_str(piece);
}
