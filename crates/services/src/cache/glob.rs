//! Redis's patterns, which differ from SQLite's: they match bytes, and `\` escapes.

/// Takes time in proportion to the two lengths multiplied, at worst.
pub fn matches(mut pattern: &[u8], mut text: &[u8]) -> bool {
    // On a mismatch it is enough to backtrack to the latest star.
    let mut after_star = None;
    loop {
        if let [b'*', rest @ ..] = pattern {
            (pattern, after_star) = (rest, Some((rest, text)));
            continue;
        }
        let Some((&byte, rest_of_text)) = text.split_first() else {
            return pattern.is_empty();
        };
        if let Some(rest) = take(pattern, byte) {
            (pattern, text) = (rest, rest_of_text);
        } else if let Some((rest, [_, shorter @ ..])) = after_star {
            (pattern, text, after_star) = (rest, shorter, Some((rest, shorter)));
        } else {
            return false;
        }
    }
}

/// The rest of the pattern, if its first element matches `byte`.
fn take(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (is_match, rest) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (is_member, rest) = take_class(class, byte);
            (!is_member, rest)
        }
        [b'[', class @ ..] => take_class(class, byte),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte, rest),
    };
    is_match.then_some(rest)
}

/// A class that is never closed ends with the pattern.
fn take_class(mut class: &[u8], byte: u8) -> (bool, &[u8]) {
    let mut is_member = false;
    loop {
        let (ends, rest) = match class {
            [] => return (is_member, class),
            [b']', rest @ ..] => return (is_member, rest),
            [b'\\', literal, rest @ ..] => ([literal; 2], rest),
            [from, b'-', to, rest @ ..] => ([from.min(to), from.max(to)], rest),
            [literal, rest @ ..] => ([literal; 2], rest),
        };
        is_member |= (ends[0]..=ends[1]).contains(&&byte);
        class = rest;
    }
}
