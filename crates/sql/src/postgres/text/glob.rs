//! Writes a simple pattern with `GLOB`, for a stored definition, which any SQLite must be able to run.

use super::class::Class;
use super::pattern::{Anchor, Node, Repeat};
use crate::quote_text;

/// Past this, a condition would be unreadable in the schema.
const MAX_LENGTH: usize = 2_000;
const MAX_BRANCHES: usize = 32;

#[derive(Clone)]
enum Piece<'a> {
    Anchor(Anchor),
    /// From the least to the most characters of a class.
    Run(&'a Class, usize, Option<usize>),
}

/// The condition that `subject` matches `pattern`, if `GLOB` can state it.
pub fn condition(subject: &str, pattern: &Node) -> Option<String> {
    let branches = branches(pattern)?;
    let tests = branches.iter().map(|pieces| branch(subject, pieces));
    let condition = tests.collect::<Option<Vec<_>>>()?.join(" OR ");
    (condition.len() <= MAX_LENGTH).then(|| format!("({condition})"))
}

/// The sequences without choices, of which `node` matches any.
fn branches(node: &Node) -> Option<Vec<Vec<Piece<'_>>>> {
    let found = match node {
        Node::Class(class) => vec![vec![Piece::Run(class, 1, Some(1))]],
        Node::Anchor(anchor) => vec![vec![Piece::Anchor(*anchor)]],
        Node::Capture(_, inner) => branches(inner)?,
        Node::Repeat(inner, Repeat { min, max, .. }) => match (&**inner, min, max) {
            (Node::Class(class), _, _) if (*min, *max) != (0, Some(1)) => {
                let max = max.map(|max| max as usize);
                vec![vec![Piece::Run(class, *min as usize, max)]]
            }
            (_, 0, Some(1)) => [vec![Vec::new()], branches(inner)?].concat(),
            _ => return None,
        },
        Node::Choice(nodes) => (nodes.iter().map(branches))
            .collect::<Option<Vec<_>>>()?
            .concat(),
        Node::Sequence(nodes) => nodes.iter().try_fold(vec![Vec::new()], |heads, node| {
            let tails = branches(node)?;
            let joined = (heads.iter())
                .flat_map(|head| tails.iter().map(move |tail| [&head[..], tail].concat()));
            (heads.len() * tails.len() <= MAX_BRANCHES).then(|| joined.collect())
        })?,
    };
    let is_small = found.len() <= MAX_BRANCHES && found.iter().all(|one| one.len() <= MAX_LENGTH);
    is_small.then_some(found)
}

fn branch(subject: &str, pieces: &[Piece<'_>]) -> Option<String> {
    let starts = matches!(pieces.first(), Some(Piece::Anchor(Anchor::Start)));
    let ends = matches!(pieces.last(), Some(Piece::Anchor(Anchor::End)));
    let pieces = &pieces[usize::from(starts)..pieces.len() - usize::from(ends)];
    let mut glob = String::from(if starts { "" } else { "*" });
    let (mut length, mut stars) = (0, usize::from(!starts) + usize::from(!ends));
    // One run may vary in length. Its star matches anything, so further tests check what that took.
    let mut varying = None;
    for (index, piece) in pieces.iter().enumerate() {
        let &Piece::Run(class, min, max) = piece else {
            return None;
        };
        glob += &brackets(class)?.repeat(min);
        length += min;
        if glob.len() > MAX_LENGTH {
            return None;
        }
        let is_at_open_end = index == 0 && !starts || index + 1 == pieces.len() && !ends;
        if max != Some(min) && !is_at_open_end {
            glob.push('*');
            stars += 1;
            if *class != Class::all() || max.is_some() {
                varying = Some((class, length, max.map(|max| max - min)));
            }
        }
    }
    glob.extend((!ends).then_some('*'));
    let mut test = format!("{subject} GLOB {}", quote_text(&glob));
    if let Some((class, before, spare)) = varying {
        if stars > 1 {
            return None;
        }
        if *class != Class::all() {
            let run = format!(
                "substr({subject}, {}, length({subject}) - {length})",
                before + 1
            );
            let stranger = format!("*{}*", brackets(&class.negated())?);
            test += &format!(" AND {run} NOT GLOB {}", quote_text(&stranger));
        }
        if let Some(spare) = spare {
            test += &format!(" AND length({subject}) <= {}", length + spare);
        }
    }
    Some(test)
}

/// The glob for one character of `class`.
fn brackets(class: &Class) -> Option<String> {
    let is_negated = class.contains('\0');
    let listed = if is_negated { &class.negated() } else { class };
    match listed.ranges() {
        [] => return is_negated.then(|| "?".to_owned()),
        &[(first, last)] if first == last && !is_negated && !"*?[".contains(first) => {
            return Some(first.into());
        }
        _ => {}
    }
    // Each of `]`, `^` and `-` stands for itself only in certain places, so none may be the end of a range.
    let special = Class::new([(']', '^'), ('-', '-')]);
    let mut members = String::from_iter(listed.contains(']').then_some(']'));
    for &(first, last) in listed.negated().union(&special).negated().ranges() {
        members.push(first);
        members.extend((first != last).then_some(['-', last]).into_iter().flatten());
    }
    let order = if members.is_empty() { "-^" } else { "^-" };
    members.extend(order.chars().filter(|&char| listed.contains(char)));
    Some(format!("[{}{members}]", if is_negated { "^" } else { "" }))
}
