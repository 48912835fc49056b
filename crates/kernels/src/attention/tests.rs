use half::f16;
use proptest::prelude::*;

use crate::testing::{assert_close, cpus, noise};
use crate::{BatchLayout, Cpu, Heads, KvCache, PAGE_CELLS};

const POOL_PAGES: u32 = 40;

fn definition(qkv: &[f32], heads: Heads) -> Vec<f32> {
    let part = |row: usize, head: usize| &qkv[row * heads.qkv_width() + head * heads.size..][..heads.size];
    let cached = |value: f32| f16::from_f32(value).to_f64();
    let mut out = Vec::new();
    for row in 0..qkv.len() / heads.qkv_width() {
        for head in 0..heads.query {
            let key_head = heads.query + head / (heads.query / heads.key_value);
            let score = |cell| {
                part(row, head)
                    .iter()
                    .zip(part(cell, key_head))
                    .map(|(&q, &k)| f64::from(q) * cached(k))
                    .sum::<f64>()
            };
            let weights: Vec<_> =
                (0..=row).map(|cell| (score(cell) / (heads.size as f64).sqrt()).exp()).collect();
            let total: f64 = weights.iter().sum();
            out.extend((0..heads.size).map(|at| {
                let values = (0..=row).map(|cell| cached(part(cell, key_head + heads.key_value)[at]));
                (values.zip(&weights).map(|(value, weight)| value * weight).sum::<f64>() / total) as f32
            }));
        }
    }
    out
}

/// Feeds a sequence in chunks to a cache in which an earlier request left infinities.
fn attend(
    cpu: &mut Cpu,
    qkv: &[f32],
    heads: Heads,
    chunk: usize,
    pages: &[u32],
    visits_masked: bool,
) -> Vec<f32> {
    let mut cache = KvCache::new(2, heads, POOL_PAGES as usize).unwrap();
    let mut layout = BatchLayout::default();
    layout.push(0..POOL_PAGES as usize * PAGE_CELLS, 0..POOL_PAGES);
    cpu.store(&vec![f32::INFINITY; layout.rows() * heads.qkv_width()], &layout, 1, &mut cache);
    let mut out = vec![0.0; qkv.len() / heads.qkv_width() * heads.query_width()];
    for (index, (qkv, out)) in
        qkv.chunks(chunk * heads.qkv_width()).zip(out.chunks_mut(chunk * heads.query_width())).enumerate()
    {
        layout.reset(visits_masked);
        layout.push(index * chunk..index * chunk + qkv.len() / heads.qkv_width(), pages.iter().copied());
        cpu.store(qkv, &layout, 1, &mut cache);
        cpu.attention(qkv, &layout, 1, &cache, out);
    }
    out
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn matches_the_definition_with_the_same_bits_for_any_chunks_pages_and_masked_cells(
        key_value in 1..3usize, group in 1..9usize, lines in 1..4usize, tokens in 1..330usize, chunk in 1..40usize,
        shuffled in Just((0..POOL_PAGES).collect::<Vec<_>>()).prop_shuffle(),
    ) {
        let heads = Heads { query: key_value * group, key_value, size: 16 * lines };
        let qkv: Vec<_> = noise(tokens as u64, tokens * heads.qkv_width()).iter().map(|value| value * 3.0).collect();
        let (expected, in_order) = (definition(&qkv, heads), (0..POOL_PAGES).collect::<Vec<_>>());
        for mut cpu in cpus() {
            let whole = attend(&mut cpu, &qkv, heads, tokens, &in_order, false);
            assert_close(&whole, &expected, 5e-5);
            prop_assert!(whole == attend(&mut cpu, &qkv, heads, chunk, &shuffled, false));
            prop_assert!(whole == attend(&mut cpu, &qkv, heads, chunk, &shuffled, true));
        }
    }
}

#[test]
fn sequences_in_one_batch_see_only_themselves() {
    let heads = Heads { query: 3, key_value: 1, size: 32 };
    let (first, second) = (noise(1, 19 * heads.qkv_width()), noise(2, 5 * heads.qkv_width()));
    let (qkv, mut layout) = ([&first[..], &second].concat(), BatchLayout::default());
    layout.push(0..19, [2, 0]);
    layout.push(0..5, [1]);
    for mut cpu in cpus() {
        let (mut cache, mut out) = (KvCache::new(1, heads, 3).unwrap(), vec![0.0; 24 * heads.query_width()]);
        cpu.store(&qkv, &layout, 0, &mut cache);
        cpu.attention(&qkv, &layout, 0, &cache, &mut out);
        assert_close(&out, &[definition(&first, heads), definition(&second, heads)].concat(), 1e-5);
    }
}
