//! `streaming-penalty`: the same load yields less throughput when it is streamed.

use super::{drift, other_traffic, slot_pollution, throttling};
use crate::analysis::findings::prelude::*;
use crate::analysis::findings::remedy::settings;
use crate::analysis::findings::signals::noise::noise;
use crate::analysis::penalty::{StreamingPenalty, finished_per_second, streaming_penalties};
use crate::data::metric::Metric;

#[distributed_slice(RULES)]
pub static RULE: Rule =
    Rule::of_load("streaming-penalty", judge).tested_by(&[Modes, Ladder]).harms(&[Waits, Pace]);

/// Any frontend spends something on each token.
const LEAST_LOSS: Size = Size::factor(1.13);
/// With fewer requests, one hiccup decides a step.
const FEWEST_REQUESTS: u64 = 8;

fn judge(scope: &Scope) -> Outcome {
    let (own, mut points) = (scope.of(&[Modes]), streaming_penalties(scope.run));
    points.retain(|point| {
        point.stream_steps.iter().all(|step| own.iter().any(|own| own.summary.step == *step))
    });
    let worst_first = points
        .iter()
        .sorted_by(|a, b| b.penalty.total_cmp(&a.penalty))
        .map(|point| at_one_load(scope, point));
    worst_first
        .reduce(|worst, next| worst.or_else(|absent| next.or(Err(absent))))
        .ok_or("no load finished in both modes")?
}

fn at_one_load(scope: &Scope, point: &StreamingPenalty) -> Outcome {
    let steps =
        |numbers: &[usize]| numbers.iter().filter_map(|number| scope.run.steps.get(*number)).collect_vec();
    let (streamed, whole, by_tokens) =
        (steps(&point.stream_steps), steps(&point.non_stream_steps), point.unit == "tok/s");
    // Tokens a second bear a difference in length that requests a second do not.
    let apart = point
        .output_ratio
        .map(|ratio| ratio.max(1.0 / ratio))
        .filter(|apart| *apart <= if by_tokens { GROSS } else { SLIGHT });
    let apart = apart.ok_or("the answers of the two modes differed in length")?;
    let is_brief = |step: &&Step| step.summary.duration_s < Some(NOTICEABLE_MS / 1e3);
    let is_enough = !streamed.iter().any(is_brief)
        && (streamed.len() > 1 || streamed[0].summary.requests.ok >= FEWEST_REQUESTS);
    // The time for a thousand. Shorter answers yield fewer tokens a second by themselves, as prefill weighs more.
    let times = |steps: &[&Step], by: f64| {
        steps.iter().filter_map(|step| Some(1e6 / finished_per_second(step, by_tokens)? / by)).collect_vec()
    };
    let effect =
        Effect::contrast(&times(&whole, 1.0), &times(&streamed, apart), noise(scope)).filter(|_| is_enough);
    let ([stream, non_stream], unit, penalty) =
        ([point.stream, point.non_stream].map(figure), point.unit, point.penalty);
    effect
        .ok_or("the steps were too short to compare")?
        .decide(LEAST_LOSS, &format!("{stream} {unit} streamed and {non_stream} not"))?;
    // Reading a stream takes processor time, which a server on the same machine then lacks, and some more for switching.
    let took_its_cores = |step: &&Step| step.summary.client.busy.is_some_and(|busy| CLEAR * busy >= penalty);
    if scope.target.is_on_this_machine() && streamed.iter().all(took_its_cores) {
        Err("streaming was slower, but llmbench's own use of the cores could explain that")?;
    }
    // A late read costs a closed loop's user that much of each request's time.
    rule_out_lag(&streamed, |step| {
        let mut bounds = step.summary.client.error_bounds.iter().filter(|bound| bound.metric == Metric::E2e);
        step.summary.client.is_saturated()
            || bounds.any(|bound| 2.0 * bound.error_ms >= penalty * bound.measured_ms)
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
    let workers = settings(
        scope,
        &[(Vllm, "--api-server-count"), (Sglang, "--tokenizer-worker-num"), (TensorrtLlm, triton)],
    );
    let interval = settings(scope, &[(Vllm, "--stream-interval"), (Sglang, "--stream-interval")]);
    let advice = format!(
        "Add frontend workers{workers}, send a few tokens an event{interval}, or try the server's other frontend."
    );
    let evidence = json!({"penalty": penalty, "stream": point.stream, "non_stream": point.non_stream, "unit": unit,
                          "output_ratio": point.output_ratio, "api": scope.target.api});
    Ok(Finding::new(message, advice, evidence, &[streamed, whole].concat()).costing(penalty, "throughput"))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;
    use crate::data::plan::Mode;

    /// Eight users; streamed answers have 50 tokens.
    fn both_modes(gap_ms: u64, whole_tokens: u32) -> Run {
        let stream = request(0, 100, (1..=50).map(|token| token * gap_ms));
        let whole = Record {
            streamed: false,
            asked_output_tokens: 50,
            output_tokens: Some(whole_tokens),
            ..request(0, 100, [500])
        };
        let plan = closed(8, 100, 50);
        Run::of(vec![
            (plan.clone(), vec![stream; 8]),
            (StepPlan { mode: Mode::NonStream, ..plan }, vec![whole; 8]),
        ])
    }

    #[test]
    fn a_loss_counts_only_at_equal_lengths() {
        insta::assert_snapshot!(wording(&both_modes(40, 50)));
        assert_eq!(codes(&both_modes(11, 50)), [""; 0]);
        assert_eq!(codes(&both_modes(40, 17)), ["unequal-output"]);
    }
}
