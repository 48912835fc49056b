//! The product of one panel in plain Rust. It gives the same bits as every other variant.

use std::ops::Range;

use super::input::{ByteActivations, centre};
use super::layout::Panel;
use crate::matmul::words::layout::PANEL_ROWS;
use crate::matrix::low_bit::RUN;
use crate::pool::Scratch;

pub fn multiply(
    panel: Panel<'_>,
    input: &ByteActivations,
    tokens: Range<usize>,
    scratch: &mut Scratch,
    finish: &dyn Fn(usize, &[f32; PANEL_ROWS]),
) {
    let (kind, all_sums) = (panel.kind, scratch.take(tokens.len() * PANEL_ROWS).as_chunks_mut().0);
    let (len, centre) = (kind.block_columns() / kind.groups, centre(kind));
    all_sums.fill([0.0; PANEL_ROWS]);
    for row in 0..PANEL_ROWS {
        for (index, block) in panel.blocks(row).enumerate() {
            for (group, quants) in block.quants.chunks(len).take(kind.groups).enumerate() {
                let (column, (scale, min)) =
                    (index * kind.block_columns() + group * len, block.factors(kind, group));
                let min = scale.mul_add(f32::from(centre - kind.zero()), min);
                for (token, sums) in tokens.clone().zip(&mut *all_sums) {
                    let run = &input.row(token)[column / RUN];
                    let product = |(&weight, &value): (&u8, &i8)| {
                        (i32::from(weight) - i32::from(centre)) * i32::from(value)
                    };
                    let dot: i32 = quants.iter().zip(&run.quants[column % RUN..]).map(product).sum();
                    sums[row] = (dot as f32).mul_add(scale * run.scale, sums[row]);
                    if kind.has_min {
                        sums[row] = min.mul_add(run.total, sums[row]);
                    }
                }
            }
        }
    }
    tokens.zip(all_sums).for_each(|(token, sums)| finish(token, sums));
}
