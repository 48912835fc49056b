//! What the prompts of a file have in common, by their blocks' ids or by their text.

use std::hash::{DefaultHasher, Hasher};

use super::file::Row;
use super::lengths::BYTES_A_TOKEN;
use super::recent::RecentBlocks;
use crate::load::message::Message;

/// Mooncake's block size, for rows whose own cannot be worked out.
pub const BLOCK_TOKENS: u32 = 512;
/// The grain of a prefix that a trace gives as a length. With a finer one, a long session's ids take 100 MB.
pub const PREFIX_BLOCK_TOKENS: u32 = 64;
/// About the smallest block that a server caches.
pub const TEXT_BLOCK_BYTES: usize = 16 * BYTES_A_TOKEN;

/// The usual size at which `tokens` make so many blocks. Some traces give no id to a last, partial block.
pub fn block_size(tokens: u32, blocks: usize) -> u32 {
    let sizes = || [BLOCK_TOKENS, 16, 32, 64, 128, 256, 1024, 8].into_iter();
    (sizes().find(|size| tokens.div_ceil(*size) as usize == blocks))
        .or_else(|| sizes().find(|size| (tokens / size) as usize == blocks))
        .unwrap_or(BLOCK_TOKENS)
}

/// The ids of a prefix that a cache had though no request of its session came before: text that all such share.
pub fn common_ids(prefix: u32) -> Vec<u64> {
    (0..u64::from(prefix / PREFIX_BLOCK_TOKENS)).collect()
}

/// Makes ids for a session whose requests say only how much of the last prompt they begin with.
pub struct PrefixIds {
    last: Vec<u64>,
    next_id: u64,
}

impl PrefixIds {
    pub fn new(first_id: u64) -> Self {
        Self { last: Vec::new(), next_id: first_id }
    }

    pub fn next(&mut self, tokens: u32, prefix: u32) -> Vec<u64> {
        self.last.truncate((prefix / PREFIX_BLOCK_TOKENS) as usize);
        self.last.resize_with((tokens / PREFIX_BLOCK_TOKENS) as usize, || {
            self.next_id = self.next_id.wrapping_add(1);
            self.next_id
        });
        self.last.clone()
    }
}

/// The bytes at the start of a text that were sent lately, in whole blocks. It is then among those.
pub fn known_bytes(messages: &[Message], seen: &mut RecentBlocks) -> usize {
    let (text, mut hasher) = (Message::joined(messages), DefaultHasher::new());
    let id = |block: &[u8]| {
        hasher.write(block);
        hasher.finish()
    };
    let ids: Vec<u64> = text.as_bytes().chunks(TEXT_BLOCK_BYTES).map(id).collect();
    let known = seen.known_prefix(&ids);
    seen.extend(&ids);
    // The first block that differs may be shared in part.
    if known == 0 { 0 } else { text.len().min((known + 1) * TEXT_BLOCK_BYTES) }
}

/// For each row, the bytes at its start that another has too. In sorted order, that other is its neighbour.
pub fn shared_bytes(rows: &[Row]) -> Vec<usize> {
    let texts = |row| Row::first_messages(row).iter().map(Message::text).collect::<Vec<_>>();
    let texts: Vec<_> = rows.iter().map(texts).collect();
    let text = |place: usize| texts[place].iter().flat_map(|text| text.bytes());
    let mut order: Vec<usize> = (0..rows.len()).collect();
    order.sort_by(|a, b| text(*a).cmp(text(*b)));
    let mut shared = vec![0; rows.len()];
    for pair in order.windows(2) {
        let common = text(pair[0]).zip(text(pair[1])).take_while(|(a, b)| a == b).count();
        pair.iter().for_each(|place| shared[*place] = shared[*place].max(common));
    }
    shared
}
