//! Parses PostgreSQL's regular expressions, and the patterns of `SIMILAR TO` and `LIKE`, into one kind of tree.

use super::class::Class;
use super::like::{self, Part};
use crate::{Code, Error, Result};

const MAX_DEPTH: usize = 20;
const MAX_GROUPS: usize = 32;
/// PostgreSQL's own limit on the numbers in `{m,n}`.
const MAX_COUNT: u32 = 255;
/// The ranges of all of a pattern's classes. One `\w` has about 750.
const MAX_RANGES: usize = 50_000;
const MAX_LENGTH: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Anchor {
    Start,
    End,
    LineStart,
    LineEnd,
    WordStart,
    WordEnd,
    WordEdge,
    NotWordEdge,
}

#[derive(Clone, Debug)]
pub enum Node {
    Class(Class),
    Anchor(Anchor),
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
    /// A group, with its number.
    Capture(usize, Box<Node>),
    Repeat(Box<Node>, Repeat),
}

#[derive(Clone, Copy, Debug)]
pub struct Repeat {
    pub min: u32,
    pub max: Option<u32>,
    /// Whether it prefers to match more. `{m}` has no preference of its own.
    pub is_greedy: Option<bool>,
}

impl Repeat {
    const ANY: Self = Self {
        min: 0,
        max: None,
        is_greedy: Some(true),
    };

    pub fn is_fixed(self) -> bool {
        self.max == Some(self.min)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Flags {
    pub ignore_case: bool,
    pub is_global: bool,
    is_literal: bool,
    classes_skip_newline: bool,
    anchors_see_lines: bool,
}

impl Flags {
    pub fn with(mut self, letters: &str) -> Result<Self> {
        for letter in letters.chars() {
            match letter {
                'i' | 'c' => self.ignore_case = letter == 'i',
                'g' => self.is_global = true,
                'q' => self.is_literal = true,
                'm' | 'n' | 'p' | 's' | 'w' => {
                    self.classes_skip_newline = matches!(letter, 'm' | 'n' | 'p');
                    self.anchors_see_lines = matches!(letter, 'm' | 'n' | 'w');
                }
                't' => {}
                'b' | 'e' | 'x' => return Err(unsupported(&format!("the option {letter}"))),
                _ => {
                    let message = format!("invalid regular expression option: \"{letter}\"");
                    return Err(Error::new(Code::InvalidArgument, message));
                }
            }
        }
        Ok(self)
    }
}

pub fn invalid(why: &str) -> Error {
    Error::new(
        Code::InvalidRegex,
        format!("invalid regular expression: {why}"),
    )
}

pub fn too_complex() -> Error {
    invalid("regular expression is too complex")
}

fn unsupported(what: &str) -> Error {
    Error::unsupported(format!("{what} is not supported in a regular expression"))
}

pub fn parse(pattern: &str, flags: Flags) -> Result<Node> {
    if pattern.len() > MAX_LENGTH {
        return Err(too_complex());
    }
    let mut parser = Parser {
        rest: pattern,
        flags,
        groups: 0,
        ranges: 0,
    };
    parser.read_options()?;
    if parser.flags.is_literal {
        let chars = parser
            .rest
            .chars()
            .map(|c| parser.class(Class::one(c), false));
        return chars.collect::<Result<_>>().map(Node::Sequence);
    }
    let node = parser.choice(0)?;
    match parser.rest.is_empty() {
        true => Ok(node),
        false => Err(invalid("parentheses () not balanced")),
    }
}

/// The regular expression that a pattern of `SIMILAR TO` stands for.
pub fn from_similar(pattern: &str, escape: Option<char>) -> Result<String> {
    let (mut regex, mut chars) = (String::from("^(?:"), pattern.chars());
    // The depth of brackets, and where the members of the outer ones start, since a `]` there is a member.
    let (mut depth, mut members) = (0, 0);
    while let Some(char) = chars.next() {
        match char {
            _ if Some(char) == escape => match chars.next() {
                Some('"') if depth == 0 => return Err(unsupported("an escaped double quote")),
                Some(escaped) => regex.extend(['\\', escaped]),
                None => {}
            },
            '\\' => regex.push_str(r"\\"),
            '[' => {
                if depth == 0 {
                    members = regex.len() + 1 + usize::from(chars.as_str().starts_with('^'));
                }
                depth += 1;
                regex.push(char);
            }
            _ if depth > 0 => {
                depth -= usize::from(char == ']' && regex.len() > members);
                regex.push(char);
            }
            '%' => regex.push_str(".*"),
            '_' => regex.push('.'),
            '(' => regex.push_str("(?:"),
            '.' | '^' | '$' => regex.extend(['\\', char]),
            _ => regex.push(char),
        }
    }
    Ok(regex + ")$")
}

pub fn from_like(pattern: &str, escape: Option<char>, fold: bool) -> Result<Node> {
    if pattern.len() > MAX_LENGTH {
        return Err(too_complex());
    }
    let (mut nodes, mut chars) = (vec![Node::Anchor(Anchor::Start)], pattern.chars());
    while let Some(part) = like::next_part(&mut chars, escape)? {
        nodes.push(match part {
            Part::Char(char) if fold => Node::Class(Class::one(char).folded()),
            Part::Char(char) => Node::Class(Class::one(char)),
            Part::AnyChar => Node::Class(Class::all()),
            Part::AnyText => Node::Repeat(Node::Class(Class::all()).into(), Repeat::ANY),
        });
    }
    nodes.push(Node::Anchor(Anchor::End));
    Ok(Node::Sequence(nodes))
}

/// What a backslash, or a member of brackets, stands for.
enum Item {
    Char(char),
    Class(Class),
    Anchor(Anchor),
}

struct Parser<'a> {
    rest: &'a str,
    flags: Flags,
    groups: usize,
    ranges: usize,
}

impl<'a> Parser<'a> {
    fn eat(&mut self, prefix: &str) -> bool {
        let rest = self.rest.strip_prefix(prefix);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn next(&mut self) -> Option<char> {
        let char = self.rest.chars().next()?;
        self.rest = &self.rest[char.len_utf8()..];
        Some(char)
    }

    fn take(&mut self, most: usize, test: fn(&u8) -> bool) -> &'a str {
        let taken;
        let length = self.rest.bytes().take(most).take_while(test).count();
        (taken, self.rest) = self.rest.split_at(length);
        taken
    }

    fn read_options(&mut self) -> Result<()> {
        if self.flags.is_literal || self.eat("***=") {
            self.flags.is_literal = true;
            return Ok(());
        }
        self.eat("***:");
        let options = self.rest.strip_prefix("(?");
        if let Some((letters, rest)) = options.and_then(|options| options.split_once(')'))
            && letters.starts_with(|c: char| c.is_ascii_alphabetic())
        {
            (self.flags, self.rest) = (self.flags.with(letters)?, rest);
        }
        Ok(())
    }

    fn choice(&mut self, depth: usize) -> Result<Node> {
        if depth > MAX_DEPTH || self.groups > MAX_GROUPS {
            return Err(too_complex());
        }
        let mut branches = Vec::new();
        loop {
            let mut nodes = Vec::new();
            while !(self.rest.is_empty() || self.rest.starts_with(['|', ')'])) {
                nodes.push(match self.atom(depth)? {
                    anchor @ Node::Anchor(_) => anchor,
                    atom => match self.repeat()? {
                        Some(repeat) => Node::Repeat(atom.into(), repeat),
                        None => atom,
                    },
                });
            }
            branches.push(Node::Sequence(nodes));
            if !self.eat("|") {
                return Ok(match branches.len() {
                    1 => branches.remove(0),
                    _ => Node::Choice(branches),
                });
            }
        }
    }

    fn atom(&mut self, depth: usize) -> Result<Node> {
        if self.repeat()?.is_some() {
            return Err(invalid("quantifier operand invalid"));
        }
        let sees_lines = self.flags.anchors_see_lines;
        let item = match self.next().unwrap_or_default() {
            '(' => return self.group(depth),
            '[' if self.eat("[:<:]]") => Item::Anchor(Anchor::WordStart),
            '[' if self.eat("[:>:]]") => Item::Anchor(Anchor::WordEnd),
            '[' => return self.brackets(),
            '.' => return self.class(Class::default(), true),
            '^' if sees_lines => Item::Anchor(Anchor::LineStart),
            '$' if sees_lines => Item::Anchor(Anchor::LineEnd),
            '^' => Item::Anchor(Anchor::Start),
            '$' => Item::Anchor(Anchor::End),
            '\\' => self.escape()?,
            char => Item::Char(char),
        };
        match item {
            Item::Char(char) => self.class(Class::one(char), false),
            Item::Class(class) => self.counted(class),
            Item::Anchor(anchor) => Ok(Node::Anchor(anchor)),
        }
    }

    fn group(&mut self, depth: usize) -> Result<Node> {
        if ["?=", "?!", "?<=", "?<!"].iter().any(|way| self.eat(way)) {
            return Err(unsupported("lookahead or lookbehind")
                .with_hint("Match two regular expressions, and join the results with AND."));
        }
        let captures = !self.eat("?:");
        self.groups += usize::from(captures);
        let (number, inner) = (self.groups, self.choice(depth + 1)?);
        match (self.eat(")"), captures) {
            (false, _) => Err(invalid("parentheses () not balanced")),
            (true, true) => Ok(Node::Capture(number, inner.into())),
            (true, false) => Ok(inner),
        }
    }

    fn repeat(&mut self) -> Result<Option<Repeat>> {
        let (min, max, prefers) = match self.rest.as_bytes() {
            [b'*', ..] => (0, None, self.eat("*")),
            [b'+', ..] => (1, None, self.eat("+")),
            [b'?', ..] => (0, Some(1), self.eat("?")),
            [b'{', b'0'..=b'9', ..] => {
                self.eat("{");
                let min = self.count().unwrap_or(0);
                let is_range = self.eat(",");
                let max = if is_range { self.count() } else { Some(min) };
                if !self.eat("}") || !(min..=MAX_COUNT).contains(&max.unwrap_or(min)) {
                    return Err(invalid("invalid repetition count(s)"));
                }
                (min, max, is_range)
            }
            _ => return Ok(None),
        };
        let is_greedy = Some(!self.eat("?")).filter(|_| prefers);
        Ok(Some(Repeat {
            min,
            max,
            is_greedy,
        }))
    }

    fn count(&mut self) -> Option<u32> {
        self.take(9, u8::is_ascii_digit).parse().ok()
    }

    fn escape(&mut self) -> Result<Item> {
        let malformed = || invalid(r"invalid escape \ sequence");
        let letter = self.next().ok_or_else(malformed)?;
        let mut code = |fewest: usize, most| {
            let digits = Some(self.take(most, u8::is_ascii_hexdigit)).filter(|d| d.len() >= fewest);
            let number = digits.and_then(|digits| u32::from_str_radix(digits, 16).ok());
            number.and_then(char::from_u32).ok_or_else(malformed)
        };
        let named = |name| {
            let class = Class::named(name).unwrap_or_default();
            Item::Class(match letter.is_uppercase() {
                true => class.negated(),
                false => class,
            })
        };
        Ok(match letter {
            'd' | 'D' => named("digit"),
            's' | 'S' => named("space"),
            'w' | 'W' => named("word"),
            'A' => Item::Anchor(Anchor::Start),
            'Z' => Item::Anchor(Anchor::End),
            'm' => Item::Anchor(Anchor::WordStart),
            'M' => Item::Anchor(Anchor::WordEnd),
            'y' => Item::Anchor(Anchor::WordEdge),
            'Y' => Item::Anchor(Anchor::NotWordEdge),
            '0'..='9' => return Err(unsupported("a back reference or an octal escape")),
            _ => Item::Char(match letter {
                'a' => '\x07',
                'b' => '\x08',
                'B' => '\\',
                'e' => '\x1b',
                'f' => '\x0c',
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'v' => '\x0b',
                'x' => code(1, 255)?,
                'u' => code(4, 4)?,
                'U' => code(8, 8)?,
                _ if letter.is_ascii_alphabetic() => return Err(malformed()),
                _ => letter,
            }),
        })
    }

    fn brackets(&mut self) -> Result<Node> {
        let is_negated = self.eat("^");
        let mut ranges = Vec::new();
        while ranges.is_empty() || !self.eat("]") {
            let first = self.member()?;
            let is_range = !self.rest.starts_with("-]") && self.eat("-");
            match (first, is_range.then(|| self.member()).transpose()?) {
                (Item::Char(char), None) => ranges.push((char, char)),
                (Item::Class(class), None) => ranges.extend(class.ranges()),
                (Item::Char(first), Some(Item::Char(last)))
                    if first <= last
                        && (!self.rest.starts_with('-') || self.rest.starts_with("-]")) =>
                {
                    ranges.push((first, last));
                }
                _ => return Err(invalid("invalid character range")),
            }
            if ranges.len() > MAX_RANGES {
                return Err(too_complex());
            }
        }
        self.class(Class::new(ranges), is_negated)
    }

    fn member(&mut self) -> Result<Item> {
        let unbalanced = || invalid("brackets [] not balanced");
        if self.eat("[:") {
            let name;
            (name, self.rest) = self.rest.split_once(":]").ok_or_else(unbalanced)?;
            let is_folded = self.flags.ignore_case && matches!(name, "lower" | "upper");
            let class = Class::named(if is_folded { "alpha" } else { name });
            return (class.map(Item::Class)).ok_or_else(|| invalid("invalid character class"));
        }
        match self.next().ok_or_else(unbalanced)? {
            '[' if self.rest.starts_with(['.', '=']) => Err(unsupported("a collating element")),
            '\\' => self.escape(),
            char => Ok(Item::Char(char)),
        }
    }

    fn class(&mut self, mut class: Class, is_negated: bool) -> Result<Node> {
        if self.flags.ignore_case {
            class = class.folded();
        }
        if is_negated && self.flags.classes_skip_newline {
            class = class.union(&Class::one('\n'));
        }
        self.counted(if is_negated { class.negated() } else { class })
    }

    fn counted(&mut self, class: Class) -> Result<Node> {
        self.ranges += class.ranges().len();
        match self.ranges <= MAX_RANGES {
            true => Ok(Node::Class(class)),
            false => Err(too_complex()),
        }
    }
}
