//! The binary form of `numeric` is a count, a weight, a sign and a scale, then digits in base 10,000, the first
//! of which is worth 10,000 to the power of the weight.

use std::fmt::Write;

const POSITIVE: u16 = 0x0000;
const NEGATIVE: u16 = 0x4000;
const NAN: u16 = 0xc000;
const INFINITY: u16 = 0xd000;
const MINUS_INFINITY: u16 = 0xf000;

/// No double has this many decimal places. Without a bound, ten bytes could stand for 130,000 digits.
const MAX_PLACES: u16 = 1200;

/// The text form of a binary numeric, or `None` if it is malformed or out of range.
pub fn binary_to_text(bytes: &[u8]) -> Option<String> {
    let (words, []) = bytes.as_chunks::<2>() else {
        return None;
    };
    let (header, groups) = words.split_first_chunk::<4>()?;
    let [count, weight, sign, scale] = header.map(u16::from_be_bytes);
    let mut text = String::from(match sign {
        POSITIVE => "",
        NEGATIVE => "-",
        NAN => return Some("NaN".into()),
        INFINITY => return Some("Infinity".into()),
        MINUS_INFINITY => return Some("-Infinity".into()),
        _ => return None,
    });
    let valid = |&group| u16::from_be_bytes(group) < 10_000;
    if groups.len() != usize::from(count) || !groups.iter().all(valid) {
        return None;
    }
    if weight.cast_signed().unsigned_abs() > MAX_PLACES / 4 || scale > MAX_PLACES {
        return None;
    }
    let weight = i32::from(weight.cast_signed());
    let group_at = |power: i32| {
        let group = usize::try_from(weight - power)
            .ok()
            .and_then(|index| groups.get(index));
        group.map_or(0, |&group| u16::from_be_bytes(group))
    };
    write!(text, "{}", group_at(weight.max(0))).ok()?;
    for power in (0..weight).rev() {
        write!(text, "{:04}", group_at(power)).ok()?;
    }
    let mut fraction = String::new();
    for power in (weight + 1 - i32::from(count)..0).rev() {
        write!(fraction, "{:04}", group_at(power)).ok()?;
    }
    let fraction = fraction.trim_end_matches('0');
    if scale > 0 || !fraction.is_empty() {
        write!(text, ".{fraction:0<width$}", width = usize::from(scale)).ok()?;
    }
    Some(text)
}

/// Appends the binary form of `text`, which is `Infinity` or digits with a point, perhaps negated.
pub fn text_to_binary(text: &str, out: &mut Vec<u8>) {
    let mut words = |words: &[u16]| out.extend(words.iter().flat_map(|word| word.to_be_bytes()));
    let (sign, magnitude) = match text {
        "Infinity" => return words(&[0, 0, INFINITY, 0]),
        "-Infinity" => return words(&[0, 0, MINUS_INFINITY, 0]),
        _ => text
            .strip_prefix('-')
            .map_or((POSITIVE, text), |rest| (NEGATIVE, rest)),
    };
    let (whole, fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
    let (left, right) = (
        whole.len().next_multiple_of(4),
        fraction.len().next_multiple_of(4),
    );
    let padded = format!("{whole:0>left$}{fraction:0<right$}");
    let value = |group: &[u8]| {
        group
            .iter()
            .fold(0, |sum, digit| sum * 10 + u16::from(digit - b'0'))
    };
    let groups: Vec<u16> = padded.as_bytes().chunks(4).map(value).collect();
    let scale = fraction.len() as u16;
    let Some(last) = groups.iter().rposition(|&group| group != 0) else {
        return words(&[0, 0, POSITIVE, scale]);
    };
    let first = groups.iter().take_while(|&&group| group == 0).count();
    let weight = (left / 4) as i16 - 1 - first as i16;
    words(&[
        (last + 1 - first) as u16,
        weight.cast_unsigned(),
        sign,
        scale,
    ]);
    words(&groups[first..=last]);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes are what PostgreSQL's `numeric_send` gives.
    #[test]
    fn the_binary_form_is_postgresqls() {
        for (text, bytes) in [
            ("0", "0000000000000000"),
            ("10000", "00010001000000000001"),
            ("-12345.678", "0003000140000003000109291a7c"),
            ("0.00001", "0001fffe0000000503e8"),
            ("1.50", "000200000000000200011388"),
        ] {
            let mut binary = Vec::new();
            text_to_binary(text, &mut binary);
            assert_eq!(hex::encode(&binary), bytes);
            assert_eq!(binary_to_text(&binary).unwrap(), text);
        }
    }
}
