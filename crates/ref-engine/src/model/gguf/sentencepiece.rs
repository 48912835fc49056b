//! SentencePiece's pieces and scores as the merges of byte-pair encoding.

use std::collections::HashMap;

/// SentencePiece joins the two neighbours that make the piece with the highest score, so every way to cut a piece
/// into two others is a merge, at that piece's rank.
pub fn merges<'a>(pieces: impl Iterator<Item = (&'a str, f32)>) -> Vec<(&'a str, &'a str)> {
    /// No vocabulary has longer pieces, and the work grows with the square of the length.
    const LONGEST_PIECE: usize = 512;
    let pieces: Vec<_> = pieces.filter(|(piece, _)| piece.len() <= LONGEST_PIECE).collect();
    let known: HashMap<_, _> = pieces.iter().copied().collect();
    let mut merges = Vec::new();
    for &(piece, score) in &pieces {
        let cuts = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
        let cuts = cuts.filter(|(left, right)| known.contains_key(left) && known.contains_key(right));
        merges.extend(cuts.map(|(left, right)| (score, left, right)));
    }
    // Runs of spaces all have one score, and there the leftmost pair goes first: the longest.
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then((b.1.len(), b.2.len()).cmp(&(a.1.len(), a.2.len()))));
    merges.into_iter().map(|(_, left, right)| (left, right)).collect()
}
