//! Reads SQLite's own binary JSON, which its `jsonb()` function writes.

use super::document::write_string;

const MAX_DEPTH: usize = 500;

/// The text of the value, which its caller must still check.
pub fn to_text(mut blob: &[u8]) -> Option<String> {
    let mut text = String::new();
    write(&mut blob, 0, &mut text)?;
    blob.is_empty().then_some(text)
}

/// Takes one value off `blob`. Its first byte has its type in the low half, and in the high half its length or the
/// width of that.
fn write(blob: &mut &[u8], depth: usize, out: &mut String) -> Option<()> {
    let header = *blob.split_off_first()?;
    let length = match header >> 4 {
        length @ ..12 => length.into(),
        width => (blob.split_off(..1 << (width - 12))?.iter())
            .fold(0, |length, &byte| length << 8 | usize::from(byte)),
    };
    let mut payload = blob.split_off(..length)?;
    match header & 0xf {
        word @ 0..=2 if length == 0 => out.push_str(["null", "true", "false"][usize::from(word)]),
        3..=6 => out.push_str(str::from_utf8(payload).ok()?),
        7..=9 => out.extend(["\"", str::from_utf8(payload).ok()?, "\""]),
        10 => write_string(str::from_utf8(payload).ok()?, out),
        kind @ (11 | 12) if depth < MAX_DEPTH => {
            let (is_object, mut count) = (kind == 12, 0);
            out.push(if is_object { '{' } else { '[' });
            while !payload.is_empty() {
                let is_value = is_object && count % 2 == 1;
                out.extend((count > 0).then_some(if is_value { ':' } else { ',' }));
                write(&mut payload, depth + 1, out)?;
                count += 1;
            }
            out.push(if is_object { '}' } else { ']' });
        }
        _ => return None,
    }
    Some(())
}
