//! Tells speculative decoding, where a chunk of several tokens is one step, from chunks that gather several steps.

use super::server::Drafts;
use super::stretch::{Request, Stretch};
use crate::analysis::stats::{deviation, mean, median};

/// Fewer tokens a step change no prediction.
const LEAST_TOKENS_PER_STEP: f64 = 1.05;
/// So many chunks of one token, and of several, must have been timed.
const FEWEST_CHUNKS: usize = 20;
/// A chunk of several steps takes at least twice as long as a chunk of one. With drafts the two take as long.
const SAME_GAP: f64 = 1.25;

pub fn fit_drafts(stretches: &[Stretch]) -> Option<Drafts> {
    let requests =
        || stretches.iter().flat_map(|stretch| &stretch.requests).filter(|request| request.is_ok());
    // The first chunk is the prompt's, and the last is cut to the answer's length.
    let middle = |request: &Request| {
        let tokens =
            request.chunk_tokens.get(1..request.chunk_tokens.len().saturating_sub(1)).unwrap_or_default();
        tokens
            .iter()
            .zip(request.gaps())
            .map(|(tokens, gap)| (f64::from(*tokens), gap as f64))
            .collect::<Vec<_>>()
    };
    let chunks: Vec<(f64, f64)> = requests().flat_map(middle).collect();
    let gap = |is_single: bool| {
        let gaps = || chunks.iter().filter(|(tokens, _)| (*tokens == 1.0) == is_single).map(|(_, gap)| *gap);
        median(gaps()).filter(|_| gaps().count() >= FEWEST_CHUNKS)
    };
    let by_gaps = gap(true).zip(gap(false)).is_some_and(|(single, several)| several < single * SAME_GAP);
    let samples = stretches.iter().filter_map(|stretch| stretch.server_samples.last()?.speculation);
    let by_metrics = mean(samples.filter_map(|speculation| speculation.acceptance_length));
    let sizes: Vec<f64> = chunks.iter().map(|(tokens, _)| *tokens).collect();
    let (mean, variance) = if by_gaps {
        (mean(&sizes)?, deviation(&sizes).powi(2))
    } else {
        // Chunks that hold far more than the server's own figure gather several steps, and stand for as many.
        let each = mean(
            requests().filter_map(|it| Some(f64::from(it.later_tokens()?) / it.gaps().count().max(1) as f64)),
        )?;
        let mean = by_metrics.filter(|tokens| each < tokens * SAME_GAP && *tokens < each * SAME_GAP)?;
        (mean, mean - 1.0)
    };
    let steps: usize = requests().map(|request| request.gaps().count()).sum();
    let error = (variance / steps.max(1) as f64).sqrt() / mean;
    (mean >= LEAST_TOKENS_PER_STEP).then_some(Drafts { mean, variance, error })
}
