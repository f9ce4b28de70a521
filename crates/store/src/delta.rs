//! The bytes that changed in one page.
//!
//! Layout: page number `u32`, hash of the resulting page `u64`, run count `u16`, then for each run its
//! offset `u16`, its length less one `u16`, and its bytes.

use bytes::{Buf, BufMut};

use crate::codec::{Decoded, Malformed, take};

/// Equal bytes are skipped a block at a time, and runs of changed bytes are found a word at a time.
const BLOCK: usize = 64;
const WORD: usize = 8;
const RUN_HEADER: usize = 4;

/// Appends the delta that turns `old` into `new`, whose hash is `hash`.
pub(crate) fn encode(output: &mut Vec<u8>, number: u32, hash: u64, old: &[u8], new: &[u8]) {
    output.put_u32_le(number);
    output.put_u64_le(hash);
    let count_at = output.len();
    output.put_u16_le(0);

    let (old_blocks, new_blocks) = (old.as_chunks::<BLOCK>().0, new.as_chunks::<BLOCK>().0);
    let (old_words, new_words) = (old.as_chunks::<WORD>().0, new.as_chunks::<WORD>().0);
    let mut count: u16 = 0;
    let mut word = 0;
    while word < new_words.len() {
        let block = word / (BLOCK / WORD);
        if word % (BLOCK / WORD) == 0 && blocks_match(&old_blocks[block], &new_blocks[block]) {
            word += BLOCK / WORD;
        } else if old_words[word] == new_words[word] {
            word += 1;
        } else {
            let start = word * WORD;
            while word < new_words.len() && old_words[word] != new_words[word] {
                word += 1;
            }
            let run = &new[start..word * WORD];
            output.put_u16_le(start as u16);
            output.put_u16_le((run.len() - 1) as u16);
            output.put_slice(run);
            count += 1;
        }
    }
    output[count_at..count_at + 2].copy_from_slice(&count.to_le_bytes());
}

/// Appends a delta that turns any page into `new`.
pub(crate) fn encode_whole(output: &mut Vec<u8>, number: u32, hash: u64, new: &[u8]) {
    let opposite = Vec::from_iter(new.iter().map(|byte| !byte));
    encode(output, number, hash, &opposite, new);
}

/// The comparison has no early exit, so that it compiles to vector instructions and not to a call.
fn blocks_match(old: &[u8; BLOCK], new: &[u8; BLOCK]) -> bool {
    old.iter().zip(new).fold(0, |bits, (a, b)| bits | (a ^ b)) == 0
}

pub(crate) struct Delta<'a> {
    pub number: u32,
    pub hash: u64,
    pub page_size: u32,
    runs: &'a [u8],
}

impl<'a> Delta<'a> {
    pub fn decode(input: &mut &'a [u8], page_size: u32) -> Decoded<Self> {
        let number = input.try_get_u32_le()?;
        let hash = input.try_get_u64_le()?;
        let count = input.try_get_u16_le()?;
        let mut rest = *input;
        let mut size = 0;
        for _ in 0..count {
            let (offset, bytes) = run(&mut rest)?;
            if offset + bytes.len() > page_size as usize {
                return Err(Malformed);
            }
            size += RUN_HEADER + bytes.len();
        }
        let runs = take(input, size)?;
        Ok(Self {
            number,
            hash,
            page_size,
            runs,
        })
    }

    /// Overwrites the changed bytes. `page` has at least the size that the delta was decoded for.
    pub fn apply(&self, page: &mut [u8]) {
        let mut runs = self.runs;
        while let Ok((offset, bytes)) = run(&mut runs) {
            page[offset..offset + bytes.len()].copy_from_slice(bytes);
        }
    }
}

fn run<'a>(input: &mut &'a [u8]) -> Decoded<(usize, &'a [u8])> {
    let offset = input.try_get_u16_le()?.into();
    let length = usize::from(input.try_get_u16_le()?) + 1;
    Ok((offset, take(input, length)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delta_repairs_any_mix_of_the_old_and_new_page() {
        let mut random = dolerite_seeds::seeded();
        for _ in 0..300 {
            let size = 512 << random.usize(0..8);
            let mut old = vec![0; size];
            random.fill(&mut old);
            let mut new = old.clone();
            for _ in 0..random.usize(0..6) {
                let start = random.usize(0..size) * usize::from(random.bool());
                let length = [1, 9, 200, size][random.usize(0..4)];
                random.fill(&mut new[start..size.min(start + length)]);
            }
            let mut encoded = Vec::new();
            encode(&mut encoded, 7, 9, &old, &new);

            let pick = |(old, new): (&u8, &u8)| if random.bool() { *old } else { *new };
            let mut torn: Vec<u8> = old.iter().zip(&new).map(pick).collect();
            let mut input = &encoded[..];
            let delta = Delta::decode(&mut input, size as u32).unwrap();
            delta.apply(&mut torn);
            assert!(input.is_empty() && torn == new);
            assert_eq!((delta.number, delta.hash), (7, 9));
        }
    }

    #[test]
    fn a_small_change_makes_a_small_delta() {
        let (old, mut new) = ([0; 4096], [0; 4096]);
        new[4095] = 1;
        let mut encoded = Vec::new();
        encode(&mut encoded, 1, 0, &old, &new);
        assert_eq!(encoded.len(), 14 + RUN_HEADER + WORD);
        assert!(Delta::decode(&mut &encoded[..], 2048).is_err());
    }
}
