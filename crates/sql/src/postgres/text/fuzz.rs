//! Patterns. An input is a pattern, a line break and a text.

use std::collections::BTreeSet;

use dolerite_fuzzkit::{Check, seeds};

use super::argument::Steps;
use super::pattern::{self, Anchor, Flags, Node};
use super::regex::Regex;
use super::{glob, like};

pub const PATTERNS: Check = Check {
    holds,
    seeds: || {
        seeds([
            "^[a-z]+$\nabc",
            "(?i)(a|ab)(c|bcd)?é{1,2}\nxABcdÉ",
            "[^]\\d[:space:]-]*\\.(?:x+|y)$\nq.xx",
            "a%b_\\%\naxxbc%",
        ])
    },
};

/// Every place where a match of `node` ends, if it starts at one of `starts`. This is slow, and plainly right.
fn ends(node: &Node, text: &[char], starts: BTreeSet<usize>) -> Option<BTreeSet<usize>> {
    let keep = |at| {
        starts
            .iter()
            .copied()
            .filter(|&start| start == at)
            .collect()
    };
    Some(match node {
        Node::Class(class) => (starts.iter())
            .filter(|&&at| text.get(at).is_some_and(|&char| class.contains(char)))
            .map(|at| at + 1)
            .collect(),
        Node::Anchor(Anchor::Start) => keep(0),
        Node::Anchor(Anchor::End) => keep(text.len()),
        Node::Anchor(_) => return None,
        Node::Capture(_, inner) => ends(inner, text, starts)?,
        Node::Sequence(nodes) => {
            (nodes.iter()).try_fold(starts, |at, node| ends(node, text, at))?
        }
        Node::Choice(nodes) => nodes.iter().try_fold(BTreeSet::new(), |all, node| {
            Some(&all | &ends(node, text, starts.clone())?)
        })?,
        Node::Repeat(inner, repeat) => {
            let mut all = (0..repeat.min).try_fold(starts, |at, _| ends(inner, text, at))?;
            let mut new = all.clone();
            for _ in repeat.min..repeat.max.unwrap_or(u32::MAX) {
                new = &ends(inner, text, new)? - &all;
                if new.is_empty() {
                    break;
                }
                all.extend(&new);
            }
            all
        }
    })
}

/// The first and last end of the leftmost match, after its start, in characters.
fn leftmost(node: &Node, text: &[char]) -> Option<Option<[usize; 3]>> {
    for start in 0..=text.len() {
        let ends = ends(node, text, [start].into())?;
        if let Some((first, last)) = ends.first().zip(ends.last()) {
            return Some(Some([start, *first, *last]));
        }
    }
    Some(None)
}

fn holds(input: &[u8]) -> bool {
    let parts = str::from_utf8(input)
        .ok()
        .and_then(|text| text.split_once('\n'));
    let Some((source, text)) = parts.filter(|(source, text)| source.len() + text.len() < 80) else {
        return false;
    };
    let (chars, steps) = (Vec::from_iter(text.chars()), &mut Steps::default());
    if let Ok(tree) = pattern::from_like(source, Some('\\'), false) {
        let expected = leftmost(&tree, &chars).flatten().is_some();
        assert_eq!(
            like::matches(text, source, Some('\\'), false, steps),
            Ok(expected)
        );
    }
    _ = pattern::from_similar(source, Some('\\'));
    let Ok(regex) = Regex::new(source, Flags::default()) else {
        return false;
    };
    let tree = pattern::parse(source, Flags::default()).unwrap();
    _ = glob::condition("x", &tree);
    let (Ok(matches), Some(expected)) = (regex.is_match(text, steps), leftmost(&tree, &chars))
    else {
        return false;
    };
    assert_eq!(matches, expected.is_some());
    let mut found = Vec::new();
    _ = regex.for_each(text, false, |whole, _| {
        found.push([whole.start, whole.end].map(|at| text[..at].chars().count()));
        Ok(())
    });
    if let Some(([start, end], [leftmost, shortest, longest])) =
        found.first().copied().zip(expected)
    {
        let is_lazy = ["*?", "+?", "??", "}?"]
            .iter()
            .any(|lazy| source.contains(lazy));
        assert!(start == leftmost && (end == longest || is_lazy && end == shortest));
    }
    true
}
