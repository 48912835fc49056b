//! Where the bits of a panel lie. It takes exactly the bytes that its rows take in the file.
//!
//! A block is a series of fields, each for all 16 rows in turn: the scale, any minimum, any multiples, and for each
//! run of 32 columns as many *planes* of four bytes as a quant has bits. A *step* is four neighbouring columns. The
//! first steps lie in the low bits of a plane each, and the others are spread over the bits that remain. Six-bit
//! multiples lie in three planes in the same way.

use crate::matmul::words::layout::PANEL_ROWS;
use crate::matrix::low_bit::{Block, LowBit, RUN, half_at};

pub const STEP_COLUMNS: usize = 4;
pub const RUN_STEPS: usize = RUN / STEP_COLUMNS;
pub const PLANE_BYTES: usize = STEP_COLUMNS * PANEL_ROWS;
pub const MULTIPLE_BITS: usize = 6;
pub const MULTIPLE_PLANES: usize = 3;

/// Sixteen rows of a packed matrix.
#[derive(Clone, Copy)]
pub struct Panel<'a> {
    pub kind: LowBit,
    pub bytes: &'a [u8],
}

/// Some bits of a step: those in `mask`, once its plane has been shifted right.
#[derive(Clone, Copy)]
pub struct Piece {
    pub plane: usize,
    pub shift: u32,
    pub mask: u32,
}

/// The pieces of each step. Those that it does not need have an empty mask.
pub type Spread = [[Piece; 3]; RUN_STEPS];

pub const fn spread(bits: usize, planes: usize) -> Spread {
    const EACH_BYTE: u32 = 0x0101_0101;
    let mut pieces = [[Piece { plane: 0, shift: 0, mask: 0 }; 3]; RUN_STEPS];
    let (spare, mut plane) = (8 - bits, 0);
    while plane < planes {
        pieces[plane][0] = Piece { plane, shift: 0, mask: ((1 << bits) - 1) * EACH_BYTE };
        plane += 1;
    }
    let mut bit = 0;
    while bit < planes * spare {
        let (step, plane, place) = (bit / bits, bit / spare, bit % bits);
        let piece = &mut pieces[planes + step][plane - step * bits / spare];
        let shift = (bits + bit % spare - place) as u32;
        *piece = Piece { plane, shift, mask: piece.mask | EACH_BYTE << place };
        bit += 1;
    }
    pieces
}

/// For quants of four, five and six bits.
const QUANT_SPREADS: [Spread; 3] = [spread(4, 4), spread(5, 5), spread(6, 6)];
pub const MULTIPLE_SPREAD: Spread = spread(MULTIPLE_BITS, MULTIPLE_PLANES);

/// The planes must start out zeroed.
#[inline(always)]
fn scatter(spread: &Spread, values: &[u8], row: usize, planes: &mut [u8]) {
    let lanes = planes.as_chunks_mut::<STEP_COLUMNS>().0;
    for (&step, pieces) in values.as_chunks().0.iter().zip(spread) {
        for Piece { plane, shift, mask } in pieces {
            let lane = &mut lanes[plane * PANEL_ROWS + row];
            *lane = (u32::from_le_bytes(*lane) | (u32::from_le_bytes(step) & mask) << shift).to_le_bytes();
        }
    }
}

#[inline(always)]
fn gather(spread: &Spread, planes: &[u8], row: usize, values: &mut [u8]) {
    let lanes = planes.as_chunks::<STEP_COLUMNS>().0;
    let bits =
        |piece: &Piece| u32::from_le_bytes(lanes[piece.plane * PANEL_ROWS + row]) >> piece.shift & piece.mask;
    for (step, pieces) in values.as_chunks_mut().0.iter_mut().zip(spread) {
        *step = pieces.iter().map(bits).sum::<u32>().to_le_bytes();
    }
}

/// Packs a row of a file into a panel that started out zeroed. Returns whether its weights are finite.
#[inline(always)]
pub fn pack_row(kind: LowBit, row: usize, bytes: &[u8], panel: &mut [u8]) -> bool {
    let mut is_finite = true;
    for (out, bytes) in
        panel.chunks_mut(PANEL_ROWS * kind.block_bytes()).zip(bytes.chunks(kind.block_bytes()))
    {
        let block = Block::from_file(kind, bytes);
        is_finite &= block.scale.is_finite() && block.min.is_finite();
        let (header, runs) = out.split_at_mut(PANEL_ROWS * kind.header_bytes());
        let (halves, multiples) = header.split_at_mut(PANEL_ROWS * kind.halves_bytes());
        for (field, half) in halves.as_chunks_mut().0.chunks_mut(PANEL_ROWS).zip([block.scale, block.min]) {
            field[row] = half.to_le_bytes();
        }
        if kind.groups == 8 {
            scatter(&MULTIPLE_SPREAD, &block.multiples, row, multiples);
        } else {
            multiples.chunks_mut(PANEL_ROWS).zip(block.multiples).for_each(|(field, byte)| field[row] = byte);
        }
        for (planes, quants) in runs.chunks_mut(kind.bits * PLANE_BYTES).zip(block.quants.chunks(RUN)) {
            scatter(&QUANT_SPREADS[kind.bits - 4], quants, row, planes);
        }
    }
    is_finite
}

impl Panel<'_> {
    /// Reads the blocks of one row back.
    pub fn blocks(self, row: usize) -> impl Iterator<Item = Block> {
        let kind = self.kind;
        self.bytes.chunks(PANEL_ROWS * kind.block_bytes()).map(move |bytes| {
            let (header, runs) = bytes.split_at(PANEL_ROWS * kind.header_bytes());
            let (halves, multiples) = header.split_at(PANEL_ROWS * kind.halves_bytes());
            let mut block = Block { scale: half_at(halves, 2 * row), ..Block::PLAIN };
            if kind.has_min {
                block.min = half_at(halves, 2 * (PANEL_ROWS + row));
            }
            if kind.groups == 8 {
                gather(&MULTIPLE_SPREAD, multiples, row, &mut block.multiples);
            } else {
                multiples
                    .chunks(PANEL_ROWS)
                    .zip(&mut block.multiples)
                    .for_each(|(field, byte)| *byte = field[row]);
            }
            for (planes, quants) in runs.chunks(kind.bits * PLANE_BYTES).zip(block.quants.chunks_mut(RUN)) {
                gather(&QUANT_SPREADS[kind.bits - 4], planes, row, quants);
            }
            block
        })
    }
}
