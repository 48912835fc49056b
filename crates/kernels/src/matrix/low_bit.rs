//! GGML's formats of four to six bits a weight, read into one form.

use half::f16;

/// The weights in a block of the older formats, and in most groups of the K-quants.
pub(crate) const RUN: usize = 32;
const K_BLOCK: usize = 256;

/// What tells these formats apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct LowBit {
    pub bits: usize,
    /// The groups of a block, each with its own scale: 1, 8 with six-bit scales, or 16 with signed bytes.
    pub groups: usize,
    /// Whether a group also has a least value. If not, its quants are centred on zero.
    pub has_min: bool,
}

impl LowBit {
    pub const fn block_columns(self) -> usize {
        if self.groups == 1 { RUN } else { K_BLOCK }
    }

    /// The bytes of a block's own scale and minimum.
    pub const fn halves_bytes(self) -> usize {
        if self.has_min { 4 } else { 2 }
    }

    /// The bytes of all scales and minima of a block.
    pub const fn header_bytes(self) -> usize {
        self.halves_bytes()
            + match self.groups {
                1 => 0,
                8 => 12,
                _ => 16,
            }
    }

    pub const fn block_bytes(self) -> usize {
        self.header_bytes() + self.block_columns() * self.bits / 8
    }

    /// The quant that stands for zero.
    pub const fn zero(self) -> u8 {
        if self.has_min { 0 } else { 1 << (self.bits - 1) }
    }
}

/// A weight is `scale * multiples[group] * (quant - zero) + min * multiples[8 + group]`.
pub(crate) struct Block {
    pub scale: f16,
    pub min: f16,
    /// Signed.
    pub multiples: [u8; 16],
    pub quants: [u8; K_BLOCK],
}

impl Block {
    pub const PLAIN: Self =
        Self { scale: f16::ZERO, min: f16::ZERO, multiples: [1; 16], quants: [0; K_BLOCK] };

    #[inline(always)]
    pub fn from_file(kind: LowBit, bytes: &[u8]) -> Self {
        let mut block = Self::PLAIN;
        match kind.groups {
            1 => block.read_single_group(kind, bytes),
            8 => block.read_eight_groups(kind, bytes),
            _ => block.read_sixteen_groups(bytes),
        }
        block
    }

    /// The scale, any minimum, any fifth bits, and nibbles that pair weight `i` with weight `i + 16`.
    #[inline(always)]
    fn read_single_group(&mut self, kind: LowBit, bytes: &[u8]) {
        self.scale = half_at(bytes, 0);
        if kind.has_min {
            self.min = half_at(bytes, 2);
        }
        let (fifth, nibbles) = bytes[kind.halves_bytes()..].split_at(4 * (kind.bits - 4));
        split_nibbles(nibbles, &mut self.quants[..RUN]);
        if let Ok(fifth) = fifth.try_into().map(u32::from_le_bytes) {
            (0..RUN).for_each(|at| self.quants[at] |= (fifth >> at & 1) as u8 * 16);
        }
    }

    /// The scale, the negated minimum, their six-bit multiples, any fifth bits, and nibbles for two groups at a time.
    #[inline(always)]
    fn read_eight_groups(&mut self, kind: LowBit, bytes: &[u8]) {
        (self.scale, self.min) = (half_at(bytes, 0), -half_at(bytes, 2));
        for at in 0..4 {
            let [scale, min, later] = [4, 8, 12].map(|start| bytes[start + at]);
            self.multiples[at] = scale & 63;
            self.multiples[4 + at] = later & 15 | scale >> 6 << 4;
            self.multiples[8 + at] = min & 63;
            self.multiples[12 + at] = later >> 4 | min >> 6 << 4;
        }
        let (fifth, nibbles) = bytes[kind.header_bytes()..].split_at(RUN * (kind.bits - 4));
        for (quants, nibbles) in self.quants.chunks_mut(2 * RUN).zip(nibbles.chunks(RUN)) {
            split_nibbles(nibbles, quants);
        }
        for (group, quants) in self.quants.chunks_mut(RUN).enumerate() {
            quants.iter_mut().zip(fifth).for_each(|(quant, bits)| *quant |= (bits >> group & 1) << 4);
        }
    }

    /// Nibbles and then the top two bits, each for half a block at a time; the multiples; the scale.
    #[inline(always)]
    fn read_sixteen_groups(&mut self, bytes: &[u8]) {
        let (nibbles, rest) = bytes.split_at(K_BLOCK / 2);
        let (tops, rest) = rest.split_at(K_BLOCK / 4);
        self.multiples.copy_from_slice(&rest[..16]);
        self.scale = half_at(rest, 16);
        for (half, quants) in self.quants.chunks_mut(K_BLOCK / 2).enumerate() {
            split_nibbles(&nibbles[half * 2 * RUN..][..2 * RUN], quants);
            for (run, quants) in quants.chunks_mut(RUN).enumerate() {
                let tops = &tops[half * RUN..];
                quants.iter_mut().zip(tops).for_each(|(quant, top)| *quant |= (top >> (2 * run) & 3) << 4);
            }
        }
    }

    /// A group's scale and least value.
    #[inline(always)]
    pub fn factors(&self, kind: LowBit, group: usize) -> (f32, f32) {
        let times = |half: f16, at: usize| half.to_f32() * f32::from(self.multiples[at] as i8);
        (times(self.scale, group), if kind.has_min { times(self.min, 8 + group) } else { 0.0 })
    }

    #[inline(always)]
    pub fn decode(&self, kind: LowBit, out: &mut [f32]) {
        let (len, zero) = (kind.block_columns() / kind.groups, f32::from(kind.zero()));
        for (group, (out, quants)) in out.chunks_mut(len).zip(self.quants.chunks(len)).enumerate() {
            let (scale, min) = self.factors(kind, group);
            out.iter_mut()
                .zip(quants)
                .for_each(|(out, &quant)| *out = scale * (f32::from(quant) - zero) + min);
        }
    }
}

#[inline(always)]
pub(crate) fn half_at(bytes: &[u8], at: usize) -> f16 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]])
}

/// All low nibbles, and then all high ones.
#[inline(always)]
fn split_nibbles(bytes: &[u8], out: &mut [u8]) {
    let (low, high) = out.split_at_mut(bytes.len());
    for ((low, high), byte) in low.iter_mut().zip(high).zip(bytes) {
        (*low, *high) = (byte & 15, byte >> 4);
    }
}
