//! Runs PostgreSQL's regular expressions on `regex-lite`.
//!
//! The two agree on whether a text matches, and on where the match starts. PostgreSQL then takes the longest match, or
//! the shortest if the first quantifier is lazy, while `regex-lite` takes the first in the order of the pattern. Those
//! are the same for a *plain* pattern: one with no choice, whose quantifiers are all on single characters and are all
//! greedy or all lazy. For any other, each match is checked, and one that PostgreSQL might not choose is an error.

use std::cell::{OnceCell, RefCell};
use std::fmt::Write;
use std::ops::Range;
use std::rc::Rc;

use regex_lite::{Captures, RegexBuilder};

use super::argument::Steps;
use super::class::{Class, is_alphanumeric};
use super::pattern::{self, Anchor, Flags, Node};
use crate::{Error, Result};

const CACHED: usize = 8;
/// Larger patterns are compiled for each call, so that a thread keeps little memory.
const MAX_CACHED_STATES: usize = 2_000;
const MAX_STATES: usize = 20_000;
/// Compiling a pattern takes about as long as passing over this many bytes.
const COMPILING: usize = 2_000;

thread_local! {
    /// The patterns used last, the latest first.
    static CACHE: RefCell<Vec<Rc<Regex>>> = const { RefCell::new(Vec::new()) };
}

/// Where a match is, and then each group of it.
type Groups = Vec<Option<Range<usize>>>;

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Forward,
    /// With the branches of each choice in the opposite order.
    Swapped,
    /// For the whole text, read from its end.
    Backward,
    /// For a part of the text and the character before it, which anchors must see, read from the end.
    BackwardInside,
}

impl Order {
    fn is_backward(self) -> bool {
        matches!(self, Self::Backward | Self::BackwardInside)
    }
}

pub struct Regex {
    source: (String, Flags),
    tree: Node,
    traits: Traits,
    states: usize,
    /// The characters that a match can have, and the most of them, if that is limited.
    alphabet: Class,
    longest: Option<usize>,
    /// The compiled pattern in each [`Order`].
    compiled: [OnceCell<regex_lite::Regex>; 4],
}

#[derive(Default)]
struct Traits {
    has_word_edge: bool,
    /// Whether there is a choice, or a quantifier on more than a character.
    has_branches: bool,
    has_greedy: bool,
    has_lazy: bool,
    /// Whether the first part that has a preference prefers the longest match.
    prefers_longest: Option<bool>,
    /// Whether a group of varying length is repeated. PostgreSQL cuts the text between the rounds in its own way.
    has_uneven_rounds: bool,
    /// Whether an optional group can be empty. PostgreSQL may then report it as empty where it was left out.
    has_empty_option: bool,
}

impl Traits {
    /// Notes what `node` has. Returns its count of states, and whether it has a group and a varying length.
    fn visit(&mut self, node: &Node) -> (usize, bool, bool) {
        match node {
            Node::Class(class) => (1 + class.ranges().len() / 64, false, false),
            Node::Anchor(anchor) => {
                use Anchor::*;
                self.has_word_edge |= !matches!(anchor, Start | End | LineStart | LineEnd);
                (1, false, false)
            }
            Node::Capture(_, inner) => {
                let (states, _, varies) = self.visit(inner);
                (states.saturating_add(2), true, varies)
            }
            Node::Sequence(nodes) | Node::Choice(nodes) => {
                let is_choice = matches!(node, Node::Choice(_));
                if is_choice {
                    self.has_branches = true;
                    self.prefers_longest.get_or_insert(true);
                }
                nodes.iter().fold((1, false, is_choice), |sum, node| {
                    let one = self.visit(node);
                    (sum.0.saturating_add(one.0), sum.1 | one.1, sum.2 | one.2)
                })
            }
            Node::Repeat(inner, repeat) => {
                self.prefers_longest = self.prefers_longest.or(repeat.is_greedy);
                self.has_greedy |= repeat.is_greedy == Some(true);
                self.has_lazy |= repeat.is_greedy == Some(false);
                self.has_branches |= !matches!(**inner, Node::Class(_));
                let (states, has_group, varies) = self.visit(inner);
                self.has_uneven_rounds |= has_group && varies && repeat.max != Some(1);
                self.has_empty_option |= has_group && can_be_empty(inner);
                let copies = repeat.max.unwrap_or(repeat.min).max(1) as usize;
                let states = states.saturating_add(1).saturating_mul(copies);
                (states, has_group, varies || !repeat.is_fixed())
            }
        }
    }

    fn is_plain(&self) -> bool {
        !(self.has_branches || self.has_greedy && self.has_lazy)
    }
}

impl Regex {
    pub fn cached(pattern: &str, flags: Flags) -> Result<Rc<Self>> {
        CACHE.with_borrow_mut(|cache| {
            let is_same = |kept: &Rc<Self>| kept.source.0 == pattern && kept.source.1 == flags;
            if let Some(index) = cache.iter().position(is_same) {
                cache[..=index].rotate_right(1);
                return Ok(cache[0].clone());
            }
            let regex = Rc::new(Self::new(pattern, flags)?);
            if regex.states <= MAX_CACHED_STATES {
                cache.truncate(CACHED - 1);
                cache.insert(0, regex.clone());
            }
            Ok(regex)
        })
    }

    pub fn new(pattern: &str, flags: Flags) -> Result<Self> {
        let (tree, mut traits) = (pattern::parse(pattern, flags)?, Traits::default());
        let (states, ..) = traits.visit(&tree);
        if states > MAX_STATES {
            return Err(pattern::too_complex());
        }
        let mut ranges = Vec::new();
        Ok(Self {
            longest: longest(&tree, &mut ranges),
            alphabet: Class::new(ranges),
            source: (pattern.to_owned(), flags),
            tree,
            traits,
            states,
            compiled: Default::default(),
        })
    }

    fn compiled(&self, order: Order) -> Result<&regex_lite::Regex> {
        let cell = &self.compiled[order as usize];
        if let Some(compiled) = cell.get() {
            return Ok(compiled);
        }
        let mut source = String::new();
        write(&self.tree, order, &mut source);
        source.push_str(match order {
            Order::Forward | Order::Swapped => "",
            Order::Backward => r"\z",
            Order::BackwardInside => r"(?s:.)\z",
        });
        let mut builder = RegexBuilder::new(&source);
        let built = builder.size_limit(2 << 20).nest_limit(250).build();
        let built = built.map_err(|_| pattern::too_complex())?;
        Ok(cell.get_or_init(|| built))
    }

    /// Pays for one pass over `text`.
    fn start(&self, text: &str, steps: &mut Steps) -> Result<()> {
        if self.traits.has_word_edge && text.chars().any(|c| !c.is_ascii() && is_alphanumeric(c)) {
            let message = "a word boundary cannot be matched in a text with letters beyond ASCII";
            return Err(Error::unsupported(message).with_hint(r"Write (^|\W) or (\W|$)."));
        }
        steps.take(self.states.saturating_mul(text.len() + COMPILING))
    }

    pub fn is_match(&self, text: &str, steps: &mut Steps) -> Result<bool> {
        self.start(text, steps)?;
        Ok(self.compiled(Order::Forward)?.is_match(text))
    }

    /// Gives `each` the first match, or every match if the pattern is global. Unless `reads_groups`, only the whole
    /// match is sure to be PostgreSQL's.
    pub fn for_each(
        &self,
        text: &str,
        reads_groups: bool,
        mut each: impl FnMut(Range<usize>, &[Option<Range<usize>>]) -> Result<()>,
    ) -> Result<()> {
        let (mut steps, mut from) = (Steps::default(), 0);
        self.start(text, &mut steps)?;
        while let Some(found) = self.compiled(Order::Forward)?.captures_at(text, from) {
            let groups = groups(&found);
            let mut whole = groups[0].clone().unwrap_or_default();
            if !self.traits.is_plain() {
                let text = &text[..self.reach(text, whole.start)];
                steps.take(self.states.saturating_mul(text.len() - whole.start))?;
                whole.end = self.checked_end(text, &groups, reads_groups && groups.len() > 1)?;
            }
            each(whole.clone(), &groups[1..])?;
            from = match text[whole.end..].chars().next() {
                _ if !self.source.1.is_global => break,
                _ if !whole.is_empty() => whole.end,
                Some(next) => whole.end + next.len_utf8(),
                None => break,
            };
        }
        Ok(())
    }

    /// The end of the first character after `start` that no match from there can take. Only anchors see it.
    fn reach(&self, text: &str, start: usize) -> usize {
        let mut chars = text[start..].char_indices().enumerate();
        let is_beyond = |count, char| Some(count) == self.longest || !self.alphabet.contains(char);
        let found = chars.find(|&(count, (_, char))| is_beyond(count, char));
        found.map_or(text.len(), |(_, (offset, char))| {
            start + offset + char.len_utf8()
        })
    }

    /// Where PostgreSQL ends the match that starts where `found` does.
    fn checked_end(&self, text: &str, found: &Groups, reads_groups: bool) -> Result<usize> {
        let Range { start, end } = found[0].clone().unwrap_or_default();
        let is_shortest = self.traits.prefers_longest == Some(false);
        let chosen = match ends_at_end(&self.tree) {
            true => Some(end),
            false if is_shortest => None,
            false => self.longest_end(text, start)?,
        };
        let has_same_groups = || -> Result<bool> {
            let swapped = self.compiled(Order::Swapped)?.captures_at(text, start);
            let differs = (swapped.as_ref().map(groups))
                .is_some_and(|other| other[0] == found[0] && other != *found);
            let has_empty = found[1..]
                .iter()
                .any(|group| group.as_ref().is_none_or(Range::is_empty));
            // PostgreSQL gives a whole group or branch one preference, whatever the quantifiers inside it are.
            let is_unsure = self.traits.has_lazy && self.traits.has_branches
                || self.traits.has_uneven_rounds
                || self.traits.has_empty_option && has_empty;
            Ok(chosen == Some(end) && !differs && !is_unsure)
        };
        match chosen {
            Some(end) if !reads_groups || has_same_groups()? => Ok(end),
            _ => Err(Error::unsupported(
                "the regular expression can match this text in several ways",
            )
            .with_hint("Use classes such as [^,]* in place of lazy quantifiers, repeated groups and alternatives that overlap.")),
        }
    }

    /// The leftmost match in the reversed text is the one that ends last.
    fn longest_end(&self, text: &str, start: usize) -> Result<Option<usize>> {
        let before = text[..start].chars().next_back();
        let reversed = String::from_iter(text[start..].chars().rev().chain(before));
        let order = before.map_or(Order::Backward, |_| Order::BackwardInside);
        let found = self.compiled(order)?.find(&reversed);
        Ok(found.map(|found| text.len() - found.start()))
    }
}

fn groups(found: &Captures<'_>) -> Groups {
    // Groups go by name, because swapping a choice's branches changes their positions.
    let named = (1..found.len()).map(|number| found.name(&format!("g{number}")));
    let all = std::iter::once(found.get(0)).chain(named);
    all.map(|group| Some(group?.range())).collect()
}

/// A length that no match of `node` exceeds, if there is one. Adds the characters that it can take to `ranges`.
fn longest(node: &Node, ranges: &mut Vec<(char, char)>) -> Option<usize> {
    match node {
        Node::Class(class) => {
            ranges.extend(class.ranges());
            Some(1)
        }
        Node::Anchor(_) => Some(0),
        Node::Capture(_, inner) => longest(inner, ranges),
        Node::Repeat(inner, repeat) => longest(inner, ranges)?.checked_mul(repeat.max? as usize),
        Node::Sequence(nodes) | Node::Choice(nodes) => {
            let lengths = Vec::from_iter(nodes.iter().map(|node| longest(node, ranges)));
            lengths
                .into_iter()
                .try_fold(0, |sum: usize, length| sum.checked_add(length?))
        }
    }
}

fn can_be_empty(node: &Node) -> bool {
    match node {
        Node::Class(_) => false,
        Node::Anchor(_) => true,
        Node::Capture(_, inner) => can_be_empty(inner),
        Node::Repeat(inner, repeat) => repeat.min == 0 || can_be_empty(inner),
        Node::Sequence(nodes) => nodes.iter().all(can_be_empty),
        Node::Choice(nodes) => nodes.iter().any(can_be_empty),
    }
}

fn ends_at_end(node: &Node) -> bool {
    match node {
        Node::Anchor(anchor) => *anchor == Anchor::End,
        Node::Sequence(nodes) => nodes.last().is_some_and(ends_at_end),
        _ => false,
    }
}

/// Appends `node` in the syntax of `regex-lite`.
fn write(node: &Node, order: Order, out: &mut String) {
    match node {
        Node::Class(class) if class.ranges().is_empty() => out.push_str(r"[^\x00-\x{10ffff}]"),
        Node::Class(class) => {
            out.push('[');
            for &(first, last) in class.ranges() {
                _ = write!(out, r"\x{{{:x}}}-\x{{{:x}}}", first as u32, last as u32);
            }
            out.push(']');
        }
        Node::Anchor(anchor) => {
            let pair = match anchor {
                Anchor::Start => [r"\A", r"\z"],
                Anchor::End => [r"\z", r"\A"],
                Anchor::LineStart => ["(?m:^)", "(?m:$)"],
                Anchor::LineEnd => ["(?m:$)", "(?m:^)"],
                Anchor::WordStart => [r"\b{start}", r"\b{end}"],
                Anchor::WordEnd => [r"\b{end}", r"\b{start}"],
                Anchor::WordEdge => [r"\b"; 2],
                Anchor::NotWordEdge => [r"\B"; 2],
            };
            out.push_str(pair[usize::from(order.is_backward())]);
        }
        Node::Sequence(nodes) => {
            let mut nodes = Vec::from_iter(nodes);
            if order.is_backward() {
                nodes.reverse();
            }
            out.push_str("(?:");
            nodes.iter().for_each(|node| write(node, order, out));
            out.push(')');
        }
        Node::Choice(branches) => {
            let mut branches = Vec::from_iter(branches);
            if order == Order::Swapped {
                branches.reverse();
            }
            for (index, branch) in branches.iter().enumerate() {
                out.push_str(if index == 0 { "(?:" } else { "|" });
                write(branch, order, out);
            }
            out.push(')');
        }
        Node::Capture(number, inner) => {
            _ = write!(out, "(?<g{number}>");
            write(inner, order, out);
            out.push(')');
        }
        Node::Repeat(inner, repeat) => {
            write(inner, order, out);
            let max = repeat.max.map(|max| max.to_string()).unwrap_or_default();
            _ = write!(out, "{{{},{max}}}", repeat.min);
            out.extend((repeat.is_greedy == Some(false)).then_some('?'));
        }
    }
}
