//! `streaming-penalty`: the same load yields less throughput when it is streamed.

use serde_json::json;

use crate::analysis::findings::advice::settings;
use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, least, most, numbers, title};
use crate::analysis::penalty::{StreamingPenalty, finished_per_second, streaming_penalties};
use crate::analysis::stats::{Step, quantile};
use crate::data::experiment::Experiment;
use crate::data::metric::Metric;
use crate::data::server_notes::Software::*;
use crate::data::text::figure;

/// One pair of steps cannot show its own noise, so it must show more.
const LEAST_LOSS_ONCE: f64 = 0.2;
const LEAST_LOSS_REPEATED: f64 = 0.12;
const BEYOND_NOISE: f64 = 0.33;
/// A server whose threads wait for each other loses as much time as llmbench takes from one of them, and some more
/// to the switching.
const MOST_LOSS_PER_BUSY: f64 = 1.5;
/// A shorter step is decided by one hiccup.
const SHORTEST_STEP_S: f64 = 0.5;

pub fn judge(scope: &Scope) -> Outcome {
    let own = numbers(&scope.of(Experiment::Modes));
    let mut points = streaming_penalties(scope.run);
    points.retain(|point| point.stream_steps.iter().all(|step| own.contains(step)));
    let Some(any) = points.first().cloned() else {
        return Outcome::unknown("no load finished in both modes");
    };
    // Tokens a second bear a difference in length that requests a second do not.
    points.retain(|point| {
        let tolerance = if point.unit == "tok/s" { 0.5 } else { 0.1 };
        point.output_ratio.is_some_and(|ratio| (ratio - 1.0).abs() <= tolerance)
    });
    if points.is_empty() {
        return Outcome::unknown("the answers of the two modes differed in length");
    }
    points.retain(|point| is_real(scope, point));
    let Some(worst) = points.iter().max_by(|a, b| a.penalty.total_cmp(&b.penalty)) else {
        let (stream, whole, unit) = (figure(any.stream), figure(any.non_stream), any.unit);
        return Outcome::Passed(format!("{stream} {unit} streamed and {whole} not, which is no steady loss"));
    };
    let streamed = steps(scope, &worst.stream_steps);
    // Reading a stream takes processor time, which a server on the same machine then lacks.
    let took_its_cores = |step: &&Step| {
        step.summary.client.busy.is_some_and(|busy| MOST_LOSS_PER_BUSY * busy >= worst.penalty)
    };
    if scope.target.is_on_this_machine() && streamed.iter().all(took_its_cores) {
        return Outcome::unknown(
            "streaming was slower, but llmbench's own use of the cores could explain that",
        );
    }
    let finding = Details {
        severity: Severity::Warning,
        message: format!(
            "At {}, streaming cost {:.0}% of the throughput: {} against {} {}. The model does the same work in \
             both modes, so the time goes to what the frontend does for each token: detokenizing, serialising, \
             sending.",
            title(streamed[0]),
            worst.penalty * 100.0,
            figure(worst.stream),
            figure(worst.non_stream),
            worst.unit
        ),
        evidence: json!({"penalty": worst.penalty, "stream": worst.stream, "non_stream": worst.non_stream,
                         "unit": worst.unit, "output_ratio": worst.output_ratio, "api": scope.target.api}),
        advice: format!(
            "Add frontend workers{}, send a few tokens an event{}, or try the server's other frontend.",
            settings(scope, &[
                (Vllm, "--api-server-count"),
                (Sglang, "--tokenizer-worker-num"),
                (TensorrtLlm, "--num_postprocess_workers, or Triton's postprocessing_instance_count"),
            ]),
            settings(scope, &[(Vllm, "--stream-interval"), (Sglang, "--stream-interval")])
        ),
        steps: points.iter().flat_map(|point| [&point.stream_steps[..], &point.non_stream_steps].concat()).collect(),
    }
    .costing(worst.penalty, "throughput");
    // A late read costs a closed loop's user that much of each request's time.
    let has_lagged = |step: &&Step| {
        let client = &step.summary.client;
        client.is_saturated()
            || client.error_bounds.iter().any(|bound| {
                bound.metric == Metric::E2e && 2.0 * bound.error_ms >= worst.penalty * bound.measured_ms
            })
    };
    let is_one_pair = |point: &StreamingPenalty| point.range.is_none();
    Outcome::found_unless(streamed.iter().all(has_lagged), finding)
        .only_likely_if(points.iter().all(is_one_pair))
}

fn steps<'a>(scope: &Scope<'a>, numbers: &[usize]) -> Vec<&'a Step> {
    numbers.iter().filter_map(|number| scope.run.steps.get(*number)).collect()
}

fn is_real(scope: &Scope, point: &StreamingPenalty) -> bool {
    let (streamed, whole) = (steps(scope, &point.stream_steps), steps(scope, &point.non_stream_steps));
    let rates = |steps: &[&Step]| -> Vec<f64> {
        steps.iter().filter_map(|step| finished_per_second(step, point.unit == "tok/s")).collect()
    };
    let (stream, non_stream) = (rates(&streamed), rates(&whole));
    // Noise only slows a step, so the best streamed one must lose to most of the others. A frontend's ceiling
    // holds whatever else goes on; streamed steps that mostly lie below it have not shown one, and must lose to nearly all.
    let is_ceiling = quantile(stream.iter().copied(), 0.5) >= most(stream.iter().map(|rate| 0.9 * rate));
    let loss_against = |share| {
        let loss = 1.0 - most(stream.iter().copied())? / quantile(non_stream.iter().copied(), share)?;
        // Shorter answers yield fewer tokens a second by themselves, as prefill weighs more.
        Some(loss - point.output_ratio.map_or(0.0, |ratio| (1.0 - ratio).abs()))
    };
    let against_most = loss_against(if non_stream.len() > 4 { 0.6 } else { 0.5 });
    let Some(loss) = against_most.filter(|loss| is_ceiling || *loss >= BEYOND_NOISE).or(loss_against(0.2))
    else {
        return false;
    };
    if least(streamed.iter().filter_map(|step| step.summary.duration_s)) < Some(SHORTEST_STEP_S) {
        return false;
    }
    if stream.len().min(non_stream.len()) == 1 {
        return loss >= LEAST_LOSS_ONCE && streamed[0].summary.requests.ok >= 8;
    }
    loss >= LEAST_LOSS_REPEATED
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, request, wording};
    use crate::analysis::run::Run;
    use crate::data::plan::{Mode, StepPlan};
    use crate::data::record::Record;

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
