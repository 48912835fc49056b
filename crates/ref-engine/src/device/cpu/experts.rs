//! The feed-forward block, alone or as one of a mixture of experts.

use kernels::{Activations, Cpu, PackedMatrix, Write};

use super::buffers::prefix;
use crate::model::{FeedForward, Mixture};

impl FeedForward<PackedMatrix> {
    /// It uses up `input`.
    pub fn run(
        &self,
        cpu: &mut Cpu,
        input: &mut Activations,
        projected: &mut Vec<f32>,
        write: Write,
        out: &mut [f32],
    ) {
        let gate_up = prefix(projected, input.rows() * self.gate_up.rows());
        cpu.matmul(&self.gate_up, input, Write::Replace, gate_up);
        cpu.expect(&self.down);
        cpu.swiglu(gate_up, self.down.columns(), input);
        cpu.matmul(&self.down, input, write, out);
    }
}

#[derive(Clone, Copy)]
struct Pick {
    expert: usize,
    row: usize,
    weight: f32,
}

/// Which rows of a step go to which expert.
#[derive(Default)]
pub struct Routing {
    /// By expert, so that each one's weights are read once, and a row adds its experts in one order in any batch.
    picks: Vec<Pick>,
    order: Vec<usize>,
    values: Vec<f32>,
    own_rows: Activations,
}

impl Routing {
    pub fn choose(&mut self, cpu: &mut Cpu, router: &PackedMatrix, mixture: Mixture, input: &Activations) {
        let logits = prefix(&mut self.values, input.rows() * mixture.experts);
        cpu.matmul(router, input, Write::Replace, logits);
        self.picks.clear();
        for (row, logits) in logits.chunks(mixture.experts).enumerate() {
            self.order.clear();
            self.order.extend(0..mixture.experts);
            self.order.select_nth_unstable_by(mixture.used - 1, |a, b| {
                logits[*b].total_cmp(&logits[*a]).then(a.cmp(b))
            });
            let (picked, peak) =
                (&self.order[..mixture.used], logits.iter().copied().fold(f32::MIN, f32::max));
            let weight = |expert: &usize| (logits[*expert] - peak).exp();
            let total: f32 = if mixture.normalises { picked } else { &self.order }.iter().map(weight).sum();
            self.picks.extend(picked.iter().map(|expert| Pick {
                expert: *expert,
                row,
                weight: weight(expert) / total,
            }));
        }
        self.picks.sort_unstable_by_key(|pick| (pick.expert, pick.row));
    }

    pub fn add_experts(
        &mut self,
        cpu: &mut Cpu,
        experts: &[FeedForward<PackedMatrix>],
        input: &Activations,
        projected: &mut Vec<f32>,
        residual: &mut [f32],
    ) {
        let (hidden, mut groups) =
            (input.columns(), self.picks.chunk_by(|a, b| a.expert == b.expert).peekable());
        while let Some(picks) = groups.next() {
            let out = prefix(&mut self.values, picks.len() * hidden);
            self.own_rows.gather(input, picks.iter().map(|pick| pick.row));
            experts[picks[0].expert].run(cpu, &mut self.own_rows, projected, Write::Replace, out);
            groups.peek().into_iter().for_each(|next| cpu.expect(&experts[next[0].expert].gate_up));
            for (pick, out) in picks.iter().zip(out.chunks(hidden)) {
                residual[pick.row * hidden..]
                    .iter_mut()
                    .zip(out)
                    .for_each(|(sum, value)| *sum += pick.weight * value);
            }
        }
    }
}
