//! `streaming-penalty`: the same load yields less throughput when it is streamed.

use crate::analysis::findings::prelude::*;
use crate::analysis::penalty::{StreamingPenalty, finished_per_second, streaming_penalties};

rule!("streaming-penalty", EachLoad(judge), experiments: &[Modes, Ladder], harms: &[Waits, Pace]);

/// Any frontend spends something on each token.
const LEAST_LOSS: Size = Size::factor(1.13);
/// With fewer requests, one hiccup decides a step.
const FEWEST_REQUESTS: u64 = 8;

fn judge(scope: &Scope) -> Outcome {
    let own = scope.of(&[Modes]).iter().map(|step| step.number()).collect_vec();
    let mut points = streaming_penalties(scope.run);
    points.retain(|point| point.stream_steps.iter().all(|step| own.contains(step)));
    points.sort_by(|a, b| b.penalty.total_cmp(&a.penalty));
    let outcomes = points.iter().map(|point| at_one_load(scope, point));
    outcomes.find_or_first(Result::is_ok).ok_or("no load finished in both modes")?
}

fn at_one_load(scope: &Scope, point: &StreamingPenalty) -> Outcome {
    let steps = |numbers: &[usize]| numbers.each(|number| scope.run.steps.get(number));
    let (streamed, whole) = (steps(&point.stream_steps), steps(&point.non_stream_steps));
    let (unit, by_tokens, penalty) = (point.unit, point.unit == "tok/s", point.penalty);
    // Tokens a second bear a difference in length that requests a second do not.
    let apart = point.output_ratio.map_or(f64::INFINITY, |ratio| ratio.max(1.0 / ratio));
    require!(apart <= if by_tokens { GROSS } else { SLIGHT }, "the two modes' answers differed in length");
    let are_long = streamed.iter().all(|step| step.duration_s >= Some(NOTICEABLE_MS / 1e3));
    let is_enough = are_long && (streamed.len() > 1 || streamed[0].requests.ok >= FEWEST_REQUESTS);
    // The time for a thousand. Shorter answers yield fewer tokens a second by themselves, as prefill weighs more.
    let times = |all: &[&Step], by| all.each(|one| Some(1e6 / finished_per_second(one, by_tokens)? / by));
    let effect = Effect::contrast(&times(&whole, 1.0), &times(&streamed, apart), noise(scope));
    let effect = effect.filter(|_| is_enough).ok_or("the steps were too short to compare")?;
    let [stream, non_stream] = [point.stream, point.non_stream].map(figure);
    effect.decide(LEAST_LOSS, &format!("{stream} {unit} streamed and {non_stream} not"))?;
    // Reading a stream takes processor time, which a server on the same machine then lacks, and some more for switching.
    let was_busy = streamed.iter().all(|step| step.client.busy >= Some(penalty / CLEAR));
    let took_its_cores = was_busy && scope.target.is_on_this_machine();
    require!(!took_its_cores, "streaming was slower, but llmbench's own use of the cores could explain that");
    // A late read costs a closed loop's user that much of each request's time.
    rule_out_lag(&streamed, |step| {
        let mut bounds = step.client.error_bounds.iter().filter(|bound| bound.metric == Metric::E2e);
        step.client.is_saturated() || bounds.any(|bound| 2.0 * bound.error_ms >= penalty * bound.measured_ms)
    })?;
    // Others' load comes and goes, and one pair of steps cannot tell a penalty from a server that slows down anyway.
    scope.rule_out_if(CLEAR * (1.0 - penalty) > 1.0, &other_traffic::RULE)?;
    if point.range.is_none() {
        scope.rule_out(&[&drift::RULE, &slot_pollution::RULE, &throttling::RULE])?;
    }
    let (title, percent) = (title(streamed[0]), 100.0 * penalty);
    let message = format!(
        "At {title}, streaming cost {percent:.0}% of the throughput: {stream} against {non_stream} {unit}. The model \
         does the same work in both modes, so the time goes to what the frontend does for each token: detokenizing, \
         serialising, sending."
    );
    let triton = "--num_postprocess_workers, or Triton's postprocessing_instance_count";
    let other = "try the server's other frontend";
    let workers = [(Vllm, "--api-server-count"), (Sglang, "--tokenizer-worker-num"), (TensorrtLlm, triton)];
    let interval = [(Vllm, "--stream-interval"), (Sglang, "--stream-interval")];
    let (workers, interval) = (settings(scope, &workers), settings(scope, &interval));
    let advice = format!("Add frontend workers{workers}, send a few tokens an event{interval}, or {other}.");
    let evidence = json!({"penalty": penalty, "stream": point.stream, "non_stream": point.non_stream, "unit": unit,
                          "output_ratio": point.output_ratio, "api": scope.target.api});
    Ok(Finding::new(message, advice, evidence, &[streamed, whole].concat()).costing(penalty, "throughput"))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    /// Eight users; streamed answers have 50 tokens.
    fn both_modes(gap_ms: u64, whole_tokens: u32) -> Run {
        let streamed = burst(8, 100, 50, |_, token| (token + 1) * gap_ms);
        let whole = Record { streamed: false, asked_output_tokens: 50, ..request(0, 100, [500]) };
        let plan = StepPlan { mode: Mode::NonStream, ..streamed.0.clone() };
        run_of([streamed, (plan, vec![Record { output_tokens: Some(whole_tokens), ..whole }; 8])])
    }

    #[test]
    fn a_loss_counts_only_at_equal_lengths() {
        assert_snapshot!(wording(&both_modes(40, 50)));
        assert_eq!(codes(&both_modes(11, 50)), NOTHING);
        assert_eq!(codes(&both_modes(40, 17)), ["unequal-output"]);
    }
}
