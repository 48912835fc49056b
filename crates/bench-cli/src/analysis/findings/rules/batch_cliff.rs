//! `batch-cliff`: past one batch size, every step takes far longer.

use crate::analysis::findings::prelude::*;
use crate::analysis::findings::remedy::{flags, settings};
use crate::analysis::findings::signals::{batch::Batch, noise::noise};
use crate::data::what_if::Change;

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_load("batch-cliff", judge).tested_by(&[Drain, Ladder]).harms(&[Pace]);

type Burst<'a> = (&'a Step, Batch);

fn judge(scope: &Scope) -> Outcome {
    let mut steps = scope.of(&[BatchSizes]);
    steps.retain(|step| step.summary.concurrency.is_some() && has_equal_requests(step));
    steps.retain(|step| step.summary.server.and_then(|server| server.preemptions) <= Some(0.0));
    let bursts = steps.into_iter().filter_map(|step| Some((step, Batch::of(step)?)));
    let (even, uneven): (Vec<Burst>, Vec<Burst>) = bursts.partition(|(_, batch)| batch.is_even);
    let edges = even.iter().filter_map(|burst| Edge::above(scope, burst, &even));
    let Some(edge) = edges
        .filter(|edge| edge.each.exceeds(edge.least()))
        .max_by(|a, b| a.each.ratio().total_cmp(&b.each.ratio()))
    else {
        return without_jump(scope);
    };
    let Edge { sizes: [below, above], each, steps } = edge;
    // A frontend that runs out of processor time slows larger batches too, but not from one size to the next.
    if above > below + 1 && !uneven.is_empty() {
        Err(format!(
            "TPOT jumped between {below} and {above} streams, but tokens came as unevenly as from a busy frontend"
        ))?;
    }
    rule_out_lag(&steps, is_swamped)?;
    let tpot_ms = [each.usual_ms, each.slow_ms * f64::from(above) / f64::from(below)];
    let [fast, slow] = tpot_ms.map(milliseconds);
    let message = format!(
        "TPOT was {fast} with {below} streams and {slow} with {above}. All of them ran, so it is the batch's size: \
         most likely the captured GPU graphs end at {below}."
    );
    let graphs = [
        (Vllm, "--max-cudagraph-capture-size"),
        (Sglang, "--cuda-graph-max-bs"),
        (TensorrtLlm, "cuda_graph_config"),
    ];
    let (graphs, limit) = (settings(scope, &graphs), flags(scope, Change::MaxRunning(below), &[]));
    let advice =
        format!("Capture graphs for larger batches{graphs}, or admit at most {below} requests{limit}.");
    let evidence = json!({"batch_size": below, "sizes": [below, above], "tpot_ms": tpot_ms});
    Ok(Finding::new(message, advice, evidence, &steps)
        .costing(1.0 - tpot_ms[0] / tpot_ms[1], "TPOT past that size"))
}

fn without_jump(scope: &Scope) -> Outcome {
    let drained = scope.only(&[Drain]).iter().map(|step| step.summary.peak_in_flight).max();
    let largest = drained.ok_or("no batch of eight or more streams could be watched")?;
    let uneven = scope.of(&[Ladder]).into_iter().filter_map(Batch::of).filter(|batch| !batch.is_even);
    match uneven.map(|batch| u64::from(batch.streams)).min().filter(|size| *size <= largest) {
        Some(size) => Err(format!(
            "TPOT made no jump in smaller batches, and from {size} streams on tokens came too unevenly"
        )
        .into()),
        None if scope.only(&[BatchSizes]).len() > 2 * 2 => {
            Err("TPOT seemed to jump, but not each time".into())
        }
        None => passed(format!("TPOT made no lasting jump at any batch size up to {largest}")),
    }
}

/// The batches just below one size, and those just above it.
struct Edge<'a> {
    sizes: [u32; 2],
    /// In TPOT, beyond what the added streams could cost at most.
    each: Effect,
    steps: Vec<&'a Step>,
}

impl<'a> Edge<'a> {
    fn above(scope: &Scope, (step, batch): &Burst, all: &[Burst<'a>]) -> Option<Self> {
        let alike = || all.iter().filter(|(other, _)| scope.is_diagnosis() || is_same_work(step, other));
        let sizes = [
            batch.streams,
            alike().map(|(_, other)| other.streams).filter(|size| *size > batch.streams).min()?,
        ];
        let [below, above] = sizes.map(f64::from);
        let near = alike()
            .filter(|(_, own)| (below / NOTABLE..=NOTABLE * above).contains(&own.streams.into()))
            .collect_vec();
        let (fast, slow): (Vec<Batch>, Vec<Batch>) =
            near.iter().map(|one| one.1).partition(|own| own.streams <= sizes[0]);
        let fast = fast.iter().map(|own| own.tpot_ms).collect_vec();
        let slow = slow.iter().map(|own| own.tpot_ms * below / above).collect_vec();
        // A server that slowed down meanwhile would not be fast again, and a passing load would not heed the size.
        let switches = near.iter().map(|(_, own)| own.streams > sizes[0]).dedup().count() - 1;
        let is_controlled = if scope.is_diagnosis() { switches > 2 } else { above <= SLIGHT * below + 1.0 };
        let are_apart = least(slow.iter().copied())? * above / below > most(fast.iter().copied())?;
        let each = Effect::contrast(&fast, &slow, noise(scope)).filter(|_| is_controlled && are_apart)?;
        Some(Self { sizes, each, steps: near.iter().map(|(step, _)| *step).collect() })
    }

    /// Between sizes that were not closed in on, more than the batch may have changed.
    fn least(&self) -> Size {
        Size::factor(if f64::from(self.sizes[1]) > NOTABLE * f64::from(self.sizes[0]) {
            NOTABLE
        } else {
            SLIGHT
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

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
