//! Follows the measured requests through modelled caches, and finds the cache that gives the hits that were counted.

use itertools::Itertools;

use super::cache::{Cache, Found};
use super::server::CacheSettings;
use super::stretch::{Moment, Request, Stretch};
use crate::analysis::stats::{median, quantile};

/// So many requests must have met a prefix that was still cached.
const FEWEST_HITS: usize = 4;
/// Another cache has to place this share of the wrongly placed tokens right, and this share of all shared ones.
const CLEAR_GAIN: (f64, f64) = (0.5, 0.05);
/// Sizes are tried so far apart, and then so many between the neighbours of the best.
const SIZE_FACTOR: f64 = 1.3;
const FINE_SIZES: i32 = 12;
/// Whole blocks, and text that is tokenized anew, lose a few hits even in a cache that reuses everything.
const ALL_REUSED: f64 = 0.92;
/// A cache that keeps prefixes this many times longer than its size allows has a second tier.
const SECOND_TIER: f64 = 1.3;
/// No server's blocks are larger.
const LARGEST_BLOCK: u64 = 1024;

/// The workers' caches as the measured requests must have left them.
pub struct Shadow {
    settings: CacheSettings,
    pub caches: Vec<Cache>,
}

impl Shadow {
    pub fn new(settings: CacheSettings, workers: usize) -> Self {
        Self { settings, caches: (0..workers).map(|_| settings.empty_cache()).collect() }
    }

    /// Prompts are scheduled in the order of their first tokens, so that is when one is looked up.
    pub fn follow(&mut self, moment: Moment, request: &Request) -> Option<Found> {
        let cache = self.caches.get_mut(request.worker)?;
        match moment {
            Moment::Sent => None,
            Moment::FirstToken => {
                let found = cache.find(&request.path);
                cache.hold(&request.path);
                Some(found)
            }
            Moment::End => {
                let apart = (!self.settings.keeps_answers).then_some(u64::MAX - request.end_us);
                cache.release_with(&request.path, request.output_tokens.unwrap_or(0), apart);
                None
            }
        }
    }
}

/// What each of the stretch's requests found in such a cache.
fn lookups(stretch: &Stretch, settings: CacheSettings) -> Vec<Found> {
    let workers = stretch.requests.iter().map(|request| request.worker + 1).max().unwrap_or(1);
    let (mut shadow, mut all) =
        (Shadow::new(settings, workers), vec![Found::default(); stretch.requests.len()]);
    if stretch.requests.iter().any(|request| request.shared_tokens > 0) {
        for (moment, place) in stretch.moments() {
            shadow.follow(moment, &stretch.requests[place]).inspect(|found| all[place] = *found);
        }
    }
    all
}

fn hit(settings: &CacheSettings, request: &Request, found: Found) -> [f64; 2] {
    settings
        .hit(found, request.shared_tokens.max(request.path[0].tokens).into(), request.prompt_tokens() as u64)
        .map(|tokens| tokens as f64)
}

/// The counted and the expected hit of each request that shares a prefix and has both.
fn compared(stretches: &[Stretch], settings: CacheSettings) -> Vec<[f64; 2]> {
    let of_stretch = |stretch: &Stretch| {
        let known = stretch.requests.iter().zip(lookups(stretch, settings));
        known
            .filter(|(request, _)| request.shares_a_prefix() && request.is_traced && request.ttft().is_some())
            .filter_map(|(request, found)| Some([request.counted_hit?, hit(&settings, request, found)[0]]))
            .collect::<Vec<_>>()
    };
    stretches.iter().flat_map(of_stretch).collect()
}

/// Tells each request what it should have found. Gives how far apart a prefix's uses were seen to lie.
pub fn expect_hits(stretches: &mut [Stretch], settings: CacheSettings) -> f64 {
    let (settings, mut distance) = (CacheSettings { reuse: 1.0, ..settings }, 0.0_f64);
    for stretch in stretches {
        let found = lookups(stretch, settings);
        // A file's prefixes have no names in the records, so all that it computed stands for their distance.
        let (mut written, workers) = (0.0, stretch.by_worker().count().max(1) as f64);
        for (request, found) in stretch.requests.iter_mut().zip(found) {
            if request.is_traced {
                [request.expected_hit, request.loaded] = hit(&settings, request, found);
            }
            written += (request.prompt_tokens() - request.hit(1.0)) / workers;
            if request.shares_a_prefix() && request.hit(1.0) * 2.0 > request.expected_hit {
                distance = distance.max(if request.is_traced { found.distance as f64 } else { written });
            }
        }
    }
    distance
}

/// `known` has the size that the server states or that a load has filled. The reuse is absent unless counts show it.
/// Unless the workers `are_told` by the replies, a miss may be a request that is put on the wrong one.
pub fn fit_cache(
    stretches: &[Stretch],
    mut known: CacheSettings,
    are_told: bool,
) -> (CacheSettings, Option<f64>) {
    let requests = || stretches.iter().flat_map(|stretch| &stretch.requests);
    let unshared =
        requests().filter(|request| request.shared_tokens == 0).filter_map(|request| request.counted_hit);
    known.template_tokens = median(unshared).unwrap_or(0.0) as u32;
    if known.block_tokens == 1 {
        known.block_tokens = block_tokens(requests().filter_map(|request| request.counted_hit));
    }
    let shared: f64 =
        requests().filter(|it| it.counted_hit.is_some()).map(|it| f64::from(it.shared_tokens)).sum();
    let misplaced = |settings| compared(stretches, settings).iter().map(|[a, b]| (a - b).abs()).sum::<f64>();
    let as_known = misplaced(known);
    if as_known * CLEAR_GAIN.0 > shared * CLEAR_GAIN.1 {
        let longest = requests().map(Request::prompt_tokens).fold(1.0, f64::max);
        let all = stretches.iter().map(|it| it.requests.iter().map(Request::prompt_tokens).sum::<f64>());
        let with_size = |size: f64| CacheSettings { tokens: Some(size as u64), host_tokens: None, ..known };
        let (size, error) =
            best_size(longest..all.fold(longest, f64::max), |size| misplaced(with_size(size)));
        if error < as_known * CLEAR_GAIN.0 {
            match known.tokens {
                None => known.tokens = Some(size as u64),
                Some(first) if are_told && size > first as f64 * SECOND_TIER => {
                    known.host_tokens = Some(size as u64)
                }
                Some(_) => {}
            }
        }
    }
    // By the hits that are all or nearly all there, since a few evictions would outweigh every answer.
    let nearly = |settings| {
        let gaps = compared(stretches, settings).into_iter().filter(|[counted, _]| *counted > 0.0);
        quantile(gaps.map(|[counted, expected]| (counted - expected).abs()), 0.75)
    };
    let without_answers = CacheSettings { keeps_answers: false, ..known };
    if nearly(without_answers) < nearly(known) {
        known = without_answers;
    }
    let untraced = requests().filter(|request| request.shares_a_prefix() && !request.is_traced);
    let mut pairs = compared(stretches, known);
    pairs.retain(|[_, expected]| *expected > known.template_tokens.into());
    if pairs.len() < FEWEST_HITS {
        pairs.extend(
            untraced.filter_map(|request| Some([request.counted_hit?, request.shared_tokens.into()])),
        );
    }
    let reuse = (pairs.len() >= FEWEST_HITS).then(|| {
        let beyond_template = |tokens: f64| (tokens - f64::from(known.template_tokens)).max(0.0);
        let reused =
            pairs.iter().map(|[counted, expected]| beyond_template(counted.min(*expected))).sum::<f64>();
        let share =
            reused / pairs.iter().map(|[_, expected]| beyond_template(*expected)).sum::<f64>().max(1.0);
        if share > if are_told { ALL_REUSED } else { 0.5 } { 1.0 } else { share }
    });
    (known, reuse)
}

/// The size with the least error, and that error. Of several it is the middle one.
fn best_size(sizes: std::ops::Range<f64>, error: impl Fn(f64) -> f64) -> (f64, f64) {
    let best_of = |sizes: Vec<f64>| {
        let best = sizes.into_iter().map(|size| (size, error(size))).min_set_by(|a, b| a.1.total_cmp(&b.1));
        best[best.len() / 2]
    };
    let coarse =
        std::iter::successors(Some(sizes.start), |size| (*size < sizes.end).then_some(size * SIZE_FACTOR));
    let (rough, _) = best_of(coarse.collect());
    let fine = |step: i32| rough * SIZE_FACTOR.powf(f64::from(step) / f64::from(FINE_SIZES));
    best_of((-FINE_SIZES..=FINE_SIZES).map(fine).collect())
}

/// The largest power of two that divides every hit, if there are several different ones.
fn block_tokens(hits: impl Iterator<Item = f64>) -> u32 {
    let hits: Vec<u64> = hits.map(|tokens| tokens as u64).filter(|tokens| *tokens > 0).unique().collect();
    let common = hits.iter().fold(LARGEST_BLOCK, |bits, tokens| bits | tokens);
    if hits.len() < FEWEST_HITS { 1 } else { 1 << common.trailing_zeros() }
}
