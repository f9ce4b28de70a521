//! `hashtext`, by which programs make the key of an advisory lock from a name. It is Bob Jenkins's lookup3, with
//! PostgreSQL's seed and its layout of the last bytes.

pub fn hash_text(text: &[u8]) -> i32 {
    let mut state = [(0x9e37_79b9_u32 + 3_923_095).wrapping_add(text.len() as u32); 3];
    let (blocks, rest) = text.as_chunks::<12>();
    for block in blocks {
        add(&mut state, block);
        for (round, bits) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
            let [own, next, last] = [round % 3, (round + 1) % 3, (round + 2) % 3];
            state[own] = state[own].wrapping_sub(state[last]) ^ state[last].rotate_left(bits);
            state[last] = state[last].wrapping_add(state[next]);
        }
    }
    // The last block leaves the lowest byte of its third word empty.
    let mut block = [0; 12];
    for (index, &byte) in rest.iter().enumerate() {
        block[index + usize::from(index >= 8)] = byte;
    }
    add(&mut state, &block);
    for (round, bits) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let [own, last] = [(round + 2) % 3, (round + 1) % 3];
        state[own] = (state[own] ^ state[last]).wrapping_sub(state[last].rotate_left(bits));
    }
    state[2].cast_signed()
}

fn add(state: &mut [u32; 3], block: &[u8; 12]) {
    for (word, bytes) in state.iter_mut().zip(block.as_chunks().0) {
        *word = word.wrapping_add(u32::from_le_bytes(*bytes));
    }
}
