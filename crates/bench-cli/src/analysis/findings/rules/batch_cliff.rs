//! `batch-cliff`: past one batch size, every step takes far longer.

use serde_json::json;

use crate::analysis::findings::advice::settings;
use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, is_swamped, least, most, numbers};
use crate::analysis::findings::signals::batch::Batch;
use crate::analysis::findings::signals::freezes::preemptions;
use crate::analysis::stats::{Step, median};
use crate::data::experiment::Experiment;
use crate::data::server_notes::Software::*;
use crate::data::text::milliseconds;

/// Beyond what the added streams could cost at most. Padding a batch to the next captured size costs less.
pub const LEAST_JUMP: f64 = 1.15;
/// Sizes further apart than this factor were not closed in on, and their jump must exceed what a noisy machine adds.
const NEIGHBOURING: f64 = 1.15;
const LEAST_DISTANT_JUMP: f64 = 1.45;
/// Batches within this factor of the edge are compared.
const NEAR: f64 = 1.35;

type Burst<'a> = (&'a Step, Batch);

pub fn judge(scope: &Scope) -> Outcome {
    let mut steps = scope.of(Experiment::BatchSizes);
    steps.retain(|step| step.plan.experiment.is_some() && preemptions(step) <= Some(0.0));
    let (bursts, uneven_bursts): (Vec<Burst>, Vec<Burst>) = steps
        .into_iter()
        .filter_map(|step| Some((step, Batch::of(step)?)))
        .partition(|(_, batch)| batch.is_even);
    let edges = bursts.iter().filter_map(|(_, batch)| Edge::above(batch.streams, &bursts));
    if let Some(edge) = edges.max_by(|a, b| a.jump().total_cmp(&b.jump())) {
        // A frontend that runs out of processor time slows larger batches too, but not from one size to the next.
        let [below, above] = edge.sizes;
        if above > below + 1 && !uneven_bursts.is_empty() {
            return Outcome::Unknown(format!(
                "TPOT jumped between {below} and {above} streams, but tokens came as unevenly there as a frontend at \
                 its limit sends them"
            ));
        }
        return Outcome::found_unless(
            edge.slow.iter().all(|(step, _)| is_swamped(step)),
            edge.finding(scope),
        );
    }
    let drained = scope
        .of(Experiment::Drain)
        .iter()
        .filter(|_| scope.is_diagnosis())
        .map(|step| step.summary.peak_in_flight)
        .max();
    let rungs = scope.of(Experiment::Ladder).into_iter().filter_map(Batch::of);
    let uneven = rungs.filter(|batch| !batch.is_even).map(|batch| u64::from(batch.streams)).min();
    match drained {
        Some(largest) if uneven.is_some_and(|size| size <= largest) => Outcome::Unknown(format!(
            "TPOT made no jump in smaller batches, and from {} streams on their tokens came too unevenly",
            uneven.unwrap_or(largest)
        )),
        Some(largest) => {
            Outcome::Passed(format!("TPOT made no lasting jump at any batch size up to {largest}"))
        }
        None => Outcome::unknown("no batch of eight or more streams could be watched"),
    }
}

/// The batches just below one size, and those just above it.
struct Edge<'a> {
    fast: Vec<Burst<'a>>,
    slow: Vec<Burst<'a>>,
    sizes: [u32; 2],
    tpot_ms: [f64; 2],
}

impl<'a> Edge<'a> {
    fn above(size: u32, all: &[Burst<'a>]) -> Option<Self> {
        let next = all.iter().map(|(_, batch)| batch.streams).filter(|other| *other > size).min()?;
        let near = f64::from(size) / NEAR..=NEAR * f64::from(next);
        let near = all.iter().copied().filter(|(_, batch)| near.contains(&f64::from(batch.streams)));
        let (fast, slow): (Vec<Burst>, Vec<Burst>) = near.partition(|(_, batch)| batch.streams <= size);
        let times = |side: &[Burst], only: Option<u32>| -> Vec<f64> {
            let own = side.iter().filter(|(_, batch)| only.is_none_or(|size| batch.streams == size));
            own.map(|(_, batch)| batch.tpot_ms).collect()
        };
        let tpot_ms = [median(times(&fast, Some(size)))?, median(times(&slow, Some(next)))?];
        // A server that slowed down meanwhile would not be fast again, and a passing load would not heed the size.
        let mut order: Vec<(usize, bool)> =
            fast.iter().chain(&slow).map(|(step, batch)| (step.summary.step, batch.streams > size)).collect();
        order.sort_unstable();
        let switches = order.windows(2).filter(|pair| pair[0].1 != pair[1].1).count();
        let are_apart = least(times(&slow, None))? > most(times(&fast, None))?;
        let edge = Self { fast, slow, sizes: [size, next], tpot_ms };
        let least_jump =
            if f64::from(next) > NEIGHBOURING * f64::from(size) { LEAST_DISTANT_JUMP } else { LEAST_JUMP };
        (switches >= 3 && are_apart && edge.jump() >= least_jump).then_some(edge)
    }

    fn jump(&self) -> f64 {
        self.tpot_ms[1] / self.tpot_ms[0] * f64::from(self.sizes[0]) / f64::from(self.sizes[1])
    }

    fn finding(&self, scope: &Scope) -> Details {
        let ([below, above], [fast_ms, slow_ms]) = (self.sizes, self.tpot_ms);
        Details {
            severity: Severity::Warning,
            message: format!(
                "TPOT was {} with {below} streams and {} with {above}, each time they were tried in turn. All of them \
                 ran and their prompts were tiny, so it is the batch's size: most likely the captured GPU graphs end \
                 at {below}.",
                milliseconds(fast_ms),
                milliseconds(slow_ms)
            ),
            evidence: json!({"batch_size": below, "sizes": self.sizes, "tpot_ms": self.tpot_ms}),
            advice: format!(
                "Capture graphs for larger batches{}, or admit at most {below} requests{}.",
                settings(scope, &[
                    (Vllm, "--max-cudagraph-capture-size"),
                    (Sglang, "--cuda-graph-max-bs"),
                    (TensorrtLlm, "cuda_graph_config.max_batch_size"),
                ]),
                settings(scope, &[(Vllm, "--max-num-seqs"), (Sglang, "--max-running-requests"), (LlamaCpp, "--parallel")])
            ),
            steps: numbers(self.fast.iter().chain(&self.slow).map(|(step, _)| step)),
        }
        .costing(1.0 - fast_ms / slow_ms, "TPOT past that size")
    }
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, diagnosis, request, wording};
    use crate::analysis::run::Run;
    use crate::data::experiment::Experiment::{self, BatchSizes};
    use crate::data::plan::StepPlan;
    use crate::data::record::Record;

    fn burst((users, gap_ms): (u32, u64)) -> (Experiment, StepPlan, Vec<Record>) {
        let record = request(0, 32, (1..=24).map(|token| gap_ms * token));
        (BatchSizes, closed(users, 32, 24), vec![record; users as usize])
    }

    fn bursts(sizes_and_gaps: [(u32, u64); 4]) -> Run {
        diagnosis("batch-cliff", sizes_and_gaps.map(burst).into())
    }

    #[test]
    fn a_jump_must_follow_the_size_and_not_the_time() {
        insta::assert_snapshot!(wording(&bursts([(32, 17), (33, 50), (32, 17), (33, 51)])));
        assert_eq!(codes(&bursts([(32, 17), (33, 50), (32, 50), (33, 51)])), [""; 0]);
        assert_eq!(codes(&bursts([(32, 32), (40, 40), (32, 32), (40, 40)])), [""; 0]);
    }

    #[test]
    fn a_jump_between_distant_sizes_does_not_count_beside_uneven_tokens() {
        let mut steps = [(32, 17), (40, 50), (32, 17), (40, 51)].map(burst).to_vec();
        assert_eq!(codes(&diagnosis("batch-cliff", steps.clone())), ["batch-cliff"]);
        let ragged = request(0, 32, (1..=24).map(|token| 90 * (token / 3) + [0, 8, 36][token as usize % 3]));
        steps.push((BatchSizes, closed(36, 32, 24), vec![ragged; 36]));
        assert_eq!(codes(&diagnosis("batch-cliff", steps)), [""; 0]);
    }
}
