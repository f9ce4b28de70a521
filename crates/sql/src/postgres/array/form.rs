//! The text of an array, such as `{1,NULL,"a b"}`, with its elements as text.

use std::borrow::Cow;

use crate::{Code, Error, Result, Value, excerpt};

/// An element, or `None` for NULL.
pub type Element<'a> = Option<Cow<'a, str>>;

/// The text of a valid array of one dimension.
#[derive(Clone, Copy)]
pub struct Array<'a> {
    /// What is between the braces.
    body: &'a str,
    is_vector: bool,
    lower: i64,
    length: usize,
}

impl<'a> Array<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let malformed = || {
            let message = format!("malformed array literal: {}", excerpt(text.as_bytes()));
            Error::new(Code::InvalidText, message).with_hint(r#"Write it like {1,2} or {a,"b c"}."#)
        };
        let (bounds, body) = text.split_once('{').ok_or_else(malformed)?;
        let body = body.trim_matches(is_space).strip_suffix('}');
        let body = body.ok_or_else(malformed)?;
        if body.starts_with('{') {
            return Err(too_many_dimensions());
        }
        let (mut rest, mut length) = (Some(body).filter(|body| !body.is_empty()), 0);
        while rest.is_some() {
            take_element(&mut rest).ok_or_else(malformed)?;
            length += 1;
        }
        let lower = match bounds.trim_matches(is_space) {
            "" => 1,
            bounds => lower_bound(bounds, length).ok_or_else(malformed)?,
        };
        Ok(Self {
            body,
            is_vector: false,
            lower,
            length,
        })
    }

    /// Reads a stored array, or one of the catalog's vectors, such as `1 2`, whose subscripts start at 0.
    pub fn stored(value: Value<'a>) -> Result<Self> {
        let text = value
            .as_str()
            .ok_or_else(|| Error::new(Code::DatatypeMismatch, "a value is not an array"))?;
        if !text
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b' ' | b'-'))
        {
            return Self::parse(text);
        }
        Ok(Self {
            body: text,
            is_vector: true,
            lower: 0,
            length: text.split_ascii_whitespace().count(),
        })
    }

    /// The subscript of the first element.
    pub fn lower(self) -> i64 {
        self.lower
    }

    pub fn length(self) -> usize {
        self.length
    }

    pub fn elements(self) -> impl Iterator<Item = Element<'a>> + Clone {
        let mut rest = Some(self.body).filter(|body| !body.is_empty());
        let mut words = self.body.split_ascii_whitespace();
        std::iter::from_fn(move || match self.is_vector {
            true => Some(Some(words.next()?.into())),
            false => take_element(&mut rest),
        })
    }
}

pub fn too_many_dimensions() -> Error {
    Error::unsupported("arrays of more than one dimension are not supported")
        .with_hint("Use a jsonb value.")
}

fn is_space(char: char) -> bool {
    matches!(char, ' ' | '\t'..='\r')
}

/// Reads `[lower:upper]=` or `[upper]=`.
fn lower_bound(bounds: &str, length: usize) -> Option<i64> {
    let bounds = bounds.strip_suffix('=')?.trim_end_matches(is_space);
    let bounds = bounds.strip_prefix('[')?.strip_suffix(']')?;
    let (lower, upper) = bounds.split_once(':').unwrap_or(("1", bounds));
    let bound = |text: &str| text.parse::<i32>().ok().map(i64::from);
    let (lower, upper) = (bound(lower)?, bound(upper)?);
    (length > 0 && upper < i32::MAX.into() && upper - lower + 1 == length as i64).then_some(lower)
}

/// Takes an element and its comma off `rest`, which becomes `None` after the last. Returns `None` for a malformed one.
fn take_element<'a>(rest: &mut Option<&'a str>) -> Option<Element<'a>> {
    let text = rest.take()?.trim_start_matches(is_space);
    let is_quoted = text.starts_with('"');
    let text = &text[usize::from(is_quoted)..];
    let mut chars = text.char_indices();
    // Spaces at the end of a bare element are not part of it, unless they are escaped.
    let (mut end, mut has_escapes) = (0, false);
    loop {
        match (chars.next(), is_quoted) {
            (Some((_, '\\')), _) => has_escapes = chars.next().map(|_| true)?,
            (Some((_, '"')), true) => {
                *rest = match chars.as_str().trim_start_matches(is_space) {
                    "" => None,
                    after => Some(after.strip_prefix(',')?),
                };
                break;
            }
            (None, true) | (Some((_, '"' | '{' | '}')), false) => return None,
            (comma @ (None | Some((_, ','))), false) => {
                *rest = comma.map(|_| chars.as_str());
                break;
            }
            (Some((_, char)), false) if is_space(char) => continue,
            _ => {}
        }
        end = chars.offset();
    }
    match &text[..end] {
        "" if !is_quoted => None,
        word if !is_quoted && word.eq_ignore_ascii_case("null") => Some(None),
        plain if !has_escapes => Some(Some(plain.into())),
        escaped => {
            let mut chars = escaped.chars();
            let unescaped = std::iter::from_fn(|| match chars.next()? {
                '\\' => chars.next(),
                char => Some(char),
            });
            Some(Some(unescaped.collect()))
        }
    }
}

/// Appends an element, in quotes if it needs them.
pub fn write_element(element: Option<&str>, out: &mut String) {
    let Some(text) = element else {
        return out.push_str("NULL");
    };
    let is_special = |char| matches!(char, '"' | '\\' | '{' | '}' | ',') || is_space(char);
    if !(text.is_empty() || text.eq_ignore_ascii_case("null") || text.contains(is_special)) {
        return out.push_str(text);
    }
    out.push('"');
    for char in text.chars() {
        out.extend(matches!(char, '"' | '\\').then_some('\\'));
        out.push(char);
    }
    out.push('"');
}

/// Writes an array's canonical text.
#[derive(Default)]
pub struct Builder {
    body: String,
    length: i64,
}

impl Builder {
    pub fn push(&mut self, element: Option<&str>) {
        self.body.push(if self.length == 0 { '{' } else { ',' });
        write_element(element, &mut self.body);
        self.length += 1;
    }

    /// Fails once the text is longer than one call may make it.
    pub fn check_size(&self) -> Result<()> {
        crate::postgres::text::argument::check_size(self.body.len())
    }

    pub fn finish(self) -> String {
        self.finish_from(1)
    }

    /// Gives the first element the subscript `lower`.
    pub fn finish_from(self, lower: i64) -> String {
        match (self.length, lower) {
            (0, _) => "{}".to_owned(),
            (_, 1) => self.body + "}",
            (length, _) => format!("[{lower}:{}]={}}}", lower + length - 1, self.body),
        }
    }
}

impl<T: AsRef<str>> FromIterator<Option<T>> for Builder {
    fn from_iter<I: IntoIterator<Item = Option<T>>>(elements: I) -> Self {
        let mut builder = Self::default();
        for element in elements {
            builder.push(element.as_ref().map(T::as_ref));
        }
        builder
    }
}

/// The canonical text of the array of `elements`.
pub fn literal<T: AsRef<str>>(elements: impl IntoIterator<Item = Option<T>>) -> String {
    Builder::from_iter(elements).finish()
}
