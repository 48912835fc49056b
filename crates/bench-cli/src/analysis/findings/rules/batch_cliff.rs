//! `batch-cliff`: past one batch size, every step takes far longer.

use crate::analysis::findings::prelude::*;

rule!("batch-cliff", EachLoad(judge), experiments: &[Drain, Ladder], harms: &[Pace]);

type Burst<'a> = (&'a Step, Batch);

fn judge(scope: &Scope) -> Outcome {
    let steps = scope.of(&[BatchSizes]).those(|step| step.concurrency.is_some() && has_equal_requests(step));
    let bursts = steps.those(|step| !has_preempted(step)).each(|step| Some((step, Batch::of(step)?)));
    let even = bursts.those(|(_, batch)| batch.is_even);
    let edge = highest(even.each(|burst| edge_above(scope, burst, &even)), |(_, each, _)| each.ratio());
    let Some(([below, above], each, steps)) = edge else { return without_jump(scope) };
    // A frontend that runs out of processor time slows larger batches too, but not from one size to the next.
    let (is_sharp, doubt) = (above == below + 1, "tokens came as unevenly as from a busy frontend");
    let is_engines = is_sharp || even.len() == bursts.len();
    require!(is_engines, "TPOT jumped between {below} and {above} streams, but {doubt}");
    rule_out_lag(&steps, is_swamped)?;
    let tpot_ms = [each.usual_ms, each.slow_ms * f64::from(above) / f64::from(below)];
    let ([fast, slow], cost) = (tpot_ms.map(milliseconds), 1.0 - tpot_ms[0] / tpot_ms[1]);
    let message = format!(
        "TPOT was {fast} with {below} streams and {slow} with {above}. All of them ran, so it is the batch's size: \
         most likely the captured GPU graphs end at {below}."
    );
    let (vllm, sglang) = ("--max-cudagraph-capture-size", "--cuda-graph-max-bs");
    let more = settings(scope, &[(Vllm, vllm), (Sglang, sglang), (TensorrtLlm, "cuda_graph_config")]);
    let cap = flags(scope, Change::MaxRunning(below), &[]);
    let advice = format!("Capture graphs for larger batches{more}, or admit at most {below} requests{cap}.");
    let evidence = json!({"batch_size": below, "sizes": [below, above], "tpot_ms": tpot_ms});
    Ok(Finding::new(message, advice, evidence, &steps).costing(cost, "TPOT past that size"))
}

fn without_jump(scope: &Scope) -> Outcome {
    let drained = scope.only(&[Drain]).iter().map(|step| step.peak_in_flight as u32).max();
    let largest = drained.ok_or("no batch of eight or more streams could be watched")?;
    let uneven = scope.of(&[Ladder]).each(Batch::of).those(|batch| !batch.is_even);
    if let Some(size) = uneven.iter().map(|own| own.streams).min().filter(|own| largest >= *own) {
        unknown!("TPOT made no jump in smaller batches, and from {size} streams on tokens came too unevenly");
    }
    require!(scope.only(&[BatchSizes]).len() <= 2 * 2, "TPOT seemed to jump, but not each time");
    pass!("TPOT made no lasting jump at any batch size up to {largest}")
}

/// A burst's size and the next, the jump in TPOT beyond what the added streams could cost, and the steps that show it.
fn edge_above<'a>(scope: &Scope, own: Burst, all: &[Burst<'a>]) -> Option<([u32; 2], Effect, Vec<&'a Step>)> {
    let (alike, size) = (all.those(|one| scope.is_diagnosis() || is_same_work(own.0, one.0)), own.1.streams);
    let sizes = [size, alike.iter().map(|(_, other)| other.streams).filter(|other| *other > size).min()?];
    let [below, above] = sizes.map(f64::from);
    let near = alike.those(|(_, own)| (below / NOTABLE..=NOTABLE * above).contains(&own.streams.into()));
    let fast = near.each(|(_, own)| (own.streams <= size).then_some(own.tpot_ms));
    let slow = near.each(|(_, own)| (own.streams > size).then_some(own.tpot_ms * below / above));
    // A server that slowed down meanwhile would not be fast again, and a passing load would not heed the size.
    let switches = near.iter().map(|(_, own)| own.streams > size).dedup().count() - 1;
    let is_controlled = if scope.is_diagnosis() { switches > 2 } else { above <= SLIGHT * below + 1.0 };
    (is_controlled && least(&slow)? * above / below > most(&fast)?).then_some(())?;
    // Between sizes that were not closed in on, more than the batch may have changed.
    let least = Size::factor(if above > NOTABLE * below { NOTABLE } else { SLIGHT });
    let each = Effect::contrast(&fast, &slow, noise(scope)).filter(|each| each.exceeds(least))?;
    Some((sizes, each, near.iter().map(|(step, _)| *step).collect()))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    fn bursts(sizes_and_gaps: [(u32, u64); 4], more: Option<Measured>) -> Run {
        let steps = sizes_and_gaps.map(|(users, gap_ms)| burst(users, 32, 24, |_, n| gap_ms * (n + 1)));
        diagnosis("batch-cliff", steps.into_iter().chain(more).map(|step| (BatchSizes, step)))
    }

    #[test]
    fn a_jump_must_follow_the_size_and_not_the_time() {
        assert_snapshot!(wording(&bursts([(32, 17), (33, 50), (32, 17), (33, 51)], None)));
        assert_eq!(codes(&bursts([(32, 17), (33, 50), (32, 50), (33, 51)], None)), NOTHING);
        assert_eq!(codes(&bursts([(32, 32), (40, 40), (32, 32), (40, 40)], None)), NOTHING);
        // Between distant sizes it does not count beside uneven tokens.
        let distant = [(32, 17), (40, 50), (32, 17), (40, 51)];
        let ragged = burst(36, 32, 24, |_, token| 90 * (token / 3) + [0, 8, 36][token as usize % 3]);
        assert_eq!(codes(&bursts(distant, None)), ["batch-cliff"]);
        assert_eq!(codes(&bursts(distant, Some(ragged))), NOTHING);
    }
}
