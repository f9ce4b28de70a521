//! What must hold whatever a Redis client sends.

use dolerite_fuzzkit::{Check, however_cut, items, list};
use dolerite_node::cache::matches_pattern;

use super::commands::recognize;
use super::encoder::Encoder;
use super::input::Input;

const MAX_MESSAGE: usize = 1 << 30;

type Command = Vec<Vec<u8>>;

pub const COMMANDS: Check = Check {
    holds: commands,
    seeds: || {
        let lines = [
            "\u{feff}HELLO 3 AUTH ann secret SETNAME me\r\n\r\nSELECT 15\nCLIENT SETINFO LIB-NAME x\n",
            "set \"a\\x00\\n\" 'it\\'s' NX GET EX 10\r\nSET k v XX KEEPTTL\r\nGETEX k PXAT 9\r\n",
            "MULTI\nINCRBY k -5\nDECRBY k 5\nEXPIRE k 10 GT\nPSETEX k 1 v\nEXEC\nWATCH a b\n",
            "SCAN 0 MATCH a* COUNT 10 TYPE hash\nHSCAN h 0 NOVALUES\nKEYS [a-c]?\nFLUSHDB ASYNC\n",
            "HSET h f v g w\nHINCRBY h f 1\nMSETNX a 1 b 2\nRENAME a b\nGETEX k PERSIST\nAUTH p\n",
            "COMMAND INFO get\nCOMMAND COUNT\nCONFIG GET max*\nINFO server\nCLIENT ID\nPING hi\n",
        ];
        let typed = lines.map(|text| text.as_bytes().to_vec());
        let sent = typed.iter().map(|text| arrays(&read(&[text]).0));
        sent.chain(typed.clone()).collect()
    },
};

/// Reads may end anywhere, and a command is the same typed or sent as an array.
fn commands(input: &[u8]) -> bool {
    let (commands, replies, is_broken) = however_cut(input, read);
    let (again, same_replies, _) = read(&[&arrays(&commands)]);
    assert_eq!(again, commands);
    assert!(replies.starts_with(&same_replies));
    // Whatever they quote of the client's words, each command has one line at most.
    let lines = replies.iter().filter(|&&byte| byte == b'\n').count();
    assert_eq!(lines, commands.len() + usize::from(is_broken));
    replies == b"+OK\r\n".repeat(commands.len())
}

fn read(pieces: &[&[u8]]) -> (Vec<Command>, Vec<u8>, bool) {
    let (mut input, mut replies) = (Input::new(MAX_MESSAGE), Vec::new());
    let mut output = Encoder::new(&mut replies, false);
    let mut commands = Vec::new();
    for piece in pieces {
        input.buffer().feed(piece);
        loop {
            let mut arguments = match input.next(true) {
                Ok(Some(arguments)) => arguments,
                Ok(None) => break,
                Err(error) => {
                    output.error(&error);
                    return (commands, replies, true);
                }
            };
            commands.push(arguments.clone().map(Vec::from).collect());
            match recognize(&mut arguments).and_then(|spec| (spec.parse)(&mut arguments)) {
                Ok(_) => output.ok(),
                Err(error) => output.error(&error),
            }
        }
    }
    (commands, replies, false)
}

fn arrays(commands: &[Command]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for command in commands {
        bytes.extend(format!("*{}\r\n", command.len()).bytes());
        for word in command {
            bytes.extend([format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"].concat());
        }
    }
    bytes
}

pub const PATTERNS: Check = Check {
    holds: patterns,
    seeds: || vec![list(["h?l*o*", "hello"]), list([r"[^a-c][\]x]\*", "d]*"])],
};

/// A text matches itself once escaped, and a star before a pattern stands for any start of the text.
fn patterns(input: &[u8]) -> bool {
    let mut items = items(input).map(|item| &item[..item.len().min(64)]);
    let Some((pattern, text)) = items.next().zip(items.next()) else {
        return false;
    };
    let escaped: Vec<u8> = text.iter().flat_map(|&byte| [b'\\', byte]).collect();
    assert!(matches_pattern(&escaped, text));
    assert_eq!(matches_pattern(&escaped, pattern), text == pattern);
    let matches_an_end = (0..=text.len()).any(|start| matches_pattern(pattern, &text[start..]));
    let starred = [b"*", pattern].concat();
    assert_eq!(matches_pattern(&starred, text), matches_an_end);
    matches_pattern(pattern, text)
}
