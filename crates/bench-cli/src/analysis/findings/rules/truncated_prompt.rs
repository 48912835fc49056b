//! `truncated-prompt`: the server cuts long prompts short, and answers as if it had read them.

use serde_json::json;

use crate::analysis::findings::advice::settings;
use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, finished, numbers};
use crate::analysis::stats::Step;
use crate::data::experiment::Experiment;
use crate::data::plan::TokenSource;
use crate::data::record::FaultKind;
use crate::data::server_notes::Software::*;

/// A count below this is a placeholder, not a context.
const SMALLEST_CONTEXT: u32 = 64;

#[derive(Clone, Copy)]
struct Count<'a> {
    step: &'a Step,
    sent: u32,
    counted: u32,
}

impl Count<'_> {
    fn ratio(&self) -> f64 {
        f64::from(self.counted) / f64::from(self.sent.max(1))
    }
}

pub fn judge(scope: &Scope) -> Outcome {
    let steps = scope.of(Experiment::PromptLengths);
    let mut counts: Vec<Count> = Vec::new();
    for step in &steps {
        // Some servers leave what they had cached out of the count.
        let new =
            finished(step).filter(|r| r.input_source == Some(TokenSource::Server) && r.shared_tokens == 0);
        counts.extend(
            new.filter_map(|r| Some(Count { step, sent: r.asked_input_tokens?, counted: r.input_tokens? })),
        );
    }
    counts.sort_by_key(|count| count.sent);
    let (Some(shortest), Some(longest)) = (counts.first(), counts.last()) else {
        return Outcome::unknown("the server does not count a prompt's tokens");
    };
    // The preflight has seen the count follow the prompt, and has sized the prompts by it.
    let calibration = scope.target.calibration;
    let is_calibrated = calibration.source == Some(TokenSource::Server) && calibration.overhead > 0.0;
    let has_grown = f64::from(longest.counted) >= 1.5 * f64::from(shortest.counted);
    let stopped_growing = counts.iter().any(|shorter| {
        f64::from(longest.sent) >= 1.3 * f64::from(shorter.sent)
            && f64::from(longest.counted) <= 1.03 * f64::from(shorter.counted)
    });
    let is_cut = longest.counted >= SMALLEST_CONTEXT
        && (is_calibrated || has_grown)
        && if stopped_growing {
            longest.ratio() < 0.8
        } else {
            longest.ratio() < 0.6 && !scope.is_diagnosis()
        };
    if !is_cut {
        return whole(&steps, longest, has_grown);
    }
    let cut: Vec<&Count> = counts.iter().filter(|count| count.ratio() < 0.8).collect();
    let also = cut.first().filter(|count| f64::from(longest.sent) >= 1.3 * f64::from(count.sent));
    Outcome::Found(Details {
        severity: Severity::Error,
        message: format!(
            "The server counted {} tokens in a prompt of {}{}, and answered without an error. It cuts prompts to \
             fit its context, so the model never sees the rest and long prompts seem faster than they are.",
            longest.counted,
            longest.sent,
            also.map_or(String::new(), |count| format!(" and {} in one of {}", count.counted, count.sent))
        ),
        evidence: json!({"sent_tokens": longest.sent, "counted_tokens": longest.counted}),
        advice: format!(
            "Raise the context{}, or keep prompts below {} tokens.",
            settings(
                scope,
                &[
                    (Ollama, "OLLAMA_CONTEXT_LENGTH or num_ctx"),
                    (Tgi, "--max-input-tokens"),
                    (Vllm, "leave out truncate_prompt_tokens"),
                ]
            ),
            longest.counted
        ),
        steps: numbers(cut.iter().map(|count| &count.step)),
    })
}

fn whole(steps: &[&Step], longest: &Count, has_grown: bool) -> Outcome {
    let longer =
        || steps.iter().flat_map(|step| &step.sample).filter(|r| r.asked_input_tokens > Some(longest.sent));
    let is_refused = longer().any(|r| {
        r.error
            .as_ref()
            .is_some_and(|fault| matches!(fault.kind, FaultKind::Http(_) | FaultKind::StreamError))
    });
    match longer().filter_map(|record| record.asked_input_tokens).min() {
        Some(sent) if is_refused => {
            Outcome::Passed(format!("a prompt of {sent} tokens was refused, not cut"))
        }
        Some(sent) => Outcome::Unknown(format!("a prompt of {sent} tokens was not answered in time")),
        None if !has_grown => Outcome::unknown("the server's count does not follow the prompt"),
        None if longest.ratio() < 0.8 => {
            Outcome::unknown("the count fell short once, and was not checked again")
        }
        None => {
            Outcome::Passed(format!("a prompt of {} tokens was counted as {}", longest.sent, longest.counted))
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, request, wording};
    use crate::analysis::run::Run;
    use crate::data::record::Record;

    fn counted(count: fn(u32) -> u32) -> Run {
        let step = |sent| {
            (
                closed(1, sent, 2),
                vec![Record { input_tokens: Some(count(sent)), ..request(0, sent, [9, 19]) }],
            )
        };
        Run::of([500, 4000, 8000].map(step).into())
    }

    #[test]
    fn a_plateau_is_truncation_and_a_ratio_or_a_constant_is_not() {
        insta::assert_snapshot!(wording(&counted(|sent| sent.min(2048))));
        assert_eq!(codes(&counted(|sent| sent * 3 / 4)), [""; 0]);
        assert_eq!(codes(&counted(|_| 100)), [""; 0]);
    }
}
