//! A request: a first line, headers and a body.

use memchr::memchr;

use super::reply::Reply;

/// Headers are found by a linear search, so their number is limited.
const MAX_HEADERS: usize = 4096;

#[derive(Debug, Default, PartialEq)]
pub struct Request {
    pub line: String,
    headers: Vec<(String, Vec<u8>)>,
    head_size: usize,
    pub body: Vec<u8>,
}

impl Request {
    /// Parses the lines before the empty one that ends a head.
    pub fn parse(head: &[u8]) -> Result<Self, Reply> {
        let mut lines = (head.split(|&byte| byte == b'\n'))
            .map(|line| line.strip_suffix(b"\r").unwrap_or(line))
            .filter(|line| !line.is_empty());
        let mut first = lines.next().unwrap_or_default().to_vec();
        let mut headers: Vec<(String, Vec<u8>)> = Vec::new();
        for line in lines {
            if line[0].is_ascii_whitespace() {
                let previous = headers.last_mut().map_or(&mut first, |(_, value)| value);
                previous.extend_from_slice(line);
                continue;
            }
            let colon = memchr(b':', line).ok_or_else(|| Reply::broken("a header has no colon"))?;
            if headers.len() == MAX_HEADERS {
                return Err(Reply::broken(format!(
                    "there are more than {MAX_HEADERS} headers"
                )));
            }
            let name = String::from_utf8_lossy(line[..colon].trim_ascii()).into_owned();
            headers.push((name, unescape(trim_spaces(&line[colon + 1..]))));
        }
        let first =
            str::from_utf8(&first).map_err(|_| Reply::broken("the command is not UTF-8"))?;
        Ok(Self {
            line: first.trim().to_owned(),
            headers,
            head_size: head.len(),
            body: Vec::new(),
        })
    }

    pub fn size(&self) -> usize {
        self.head_size + self.body.len()
    }

    pub fn verb(&self) -> &str {
        self.line.split(' ').next().unwrap_or_default()
    }

    pub fn has(&self, name: &str) -> bool {
        (self.headers.iter()).any(|(key, _)| key.eq_ignore_ascii_case(name))
    }

    /// The last header of that name. An empty one is as good as none.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        let found = (self.headers.iter()).rfind(|(key, _)| key.eq_ignore_ascii_case(name));
        found
            .map(|(_, value)| &value[..])
            .filter(|value| !value.is_empty())
    }

    pub fn is(&self, name: &str, word: &str) -> bool {
        (self.get(name)).is_some_and(|value| value.eq_ignore_ascii_case(word.as_bytes()))
    }

    pub fn text(&self, name: &str) -> Result<Option<&str>, Reply> {
        let text = self.get(name).map(str::from_utf8).transpose();
        text.map_err(|_| Reply::malformed(name))
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str) -> Result<Option<T>, Reply> {
        let number = self.text(name)?.map(str::parse).transpose();
        number.map_err(|_| Reply::malformed(name))
    }
}

fn trim_spaces(mut bytes: &[u8]) -> &[u8] {
    while let [b' ', rest @ ..] | [rest @ .., b' '] = bytes {
        bytes = rest;
    }
    bytes
}

fn unescape(mut rest: &[u8]) -> Vec<u8> {
    let mut value = Vec::with_capacity(rest.len());
    while let Some(at) = memchr(b'\\', rest).filter(|at| at + 1 < rest.len()) {
        value.extend_from_slice(&rest[..at]);
        if let Some((character, length)) = unicode_escape(&rest[at..]) {
            value.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
            rest = &rest[at + length..];
            continue;
        }
        value.push(match rest[at + 1] {
            b'n' => b'\n',
            b'r' => b'\r',
            b't' => b'\t',
            b'b' => 0x08,
            b'f' => 0x0c,
            other => other,
        });
        rest = &rest[at + 2..];
    }
    value.extend_from_slice(rest);
    value
}

/// Reads `\uXXXX`, or two of them that are a surrogate pair. Also gives their length.
fn unicode_escape(bytes: &[u8]) -> Option<(char, usize)> {
    const LENGTH: usize = r"\u0000".len();
    let unit = |escape: &[u8]| {
        let mut unit = [0; 2];
        hex::decode_to_slice(escape.strip_prefix(br"\u")?, &mut unit).ok()?;
        Some(u16::from_be_bytes(unit))
    };
    let character = char::decode_utf16(bytes.chunks(LENGTH).map_while(unit)).next()?;
    let character = character.unwrap_or(char::REPLACEMENT_CHARACTER);
    Some((character, LENGTH * character.len_utf16()))
}
