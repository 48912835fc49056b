//! `truncated-prompt`: the server cuts long prompts short, and answers as if it had read them.

use crate::analysis::findings::prelude::*;
use crate::analysis::findings::remedy::settings;
use crate::analysis::findings::signals::failures::kind;
use crate::data::{plan::TokenSource, record::FaultKind};

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_requests("truncated-prompt", judge).tested_by(&[PromptLengths]);

/// A count below this is a placeholder, not a context.
const SMALLEST_CONTEXT: f64 = 64.0;

fn judge(scope: &Scope) -> Outcome {
    let (steps, mut counts) = (scope.of(&[PromptLengths]), Vec::<(&Step, f64, f64)>::new());
    for step in &steps {
        // Some servers leave what they had cached out of the count.
        let new = finished(step)
            .filter(|one| one.input_source == Some(TokenSource::Server) && one.shared_tokens == 0);
        counts.extend(
            new.filter_map(|one| Some((*step, one.asked_input_tokens?.into(), one.input_tokens?.into()))),
        );
    }
    counts.sort_by(|a, b| a.1.total_cmp(&b.1));
    let &(_, sent, counted) = counts.last().ok_or("the server does not count a prompt's tokens")?;
    // The preflight has seen the count follow the prompt, and has sized the prompts by it.
    let calibration = scope.target.calibration;
    let has_grown = counted >= CLEAR * counts[0].2;
    let follows =
        has_grown || (calibration.source == Some(TokenSource::Server) && calibration.overhead > 0.0);
    let plateau = counts.iter().find(|shorter| sent >= NOTABLE * shorter.1 && counted <= SLIGHT * shorter.2);
    let is_short = sent > NOTABLE * counted;
    if counted < SMALLEST_CONTEXT
        || !follows
        || !(is_short && plateau.is_some() || sent > SLIGHT * CLEAR * counted && !scope.is_diagnosis())
    {
        let longer = steps
            .iter()
            .flat_map(|step| &step.sample)
            .filter(|one| one.asked_input_tokens > Some(sent as u32));
        return match longer
            .min_by_key(|one| one.asked_input_tokens)
            .map(|one| (one.asked_input_tokens.unwrap_or(0), kind(one)))
        {
            Some((sent, Some(FaultKind::Http(_) | FaultKind::StreamError))) => {
                passed(format!("a prompt of {sent} tokens was refused, not cut"))
            }
            Some((sent, _)) => Err(format!("a prompt of {sent} tokens was not answered in time").into()),
            None if !has_grown => Err("the server's count does not follow the prompt".into()),
            None if is_short => Err("the count fell short once, and was not checked again".into()),
            None => passed(format!("a prompt of {sent} tokens was counted as {counted}")),
        };
    }
    let also = plateau.map_or(String::new(), |(_, sent, counted)| format!(" and {counted} in one of {sent}"));
    let message = format!(
        "The server counted {counted} tokens in a prompt of {sent}{also}, and answered without an error. It cuts \
         prompts to fit its context, so the model never sees the rest and long prompts seem faster than they are."
    );
    let contexts = [
        (Ollama, "OLLAMA_CONTEXT_LENGTH or num_ctx"),
        (Tgi, "--max-input-tokens"),
        (Vllm, "leave out truncate_prompt_tokens"),
    ];
    let advice =
        format!("Raise the context{}, or keep prompts below {counted} tokens.", settings(scope, &contexts));
    let cut: Vec<&Step> =
        counts.iter().filter(|count| count.1 > NOTABLE * count.2).map(|count| count.0).collect();
    Ok(Finding::new(
        message,
        advice,
        json!({"sent_tokens": sent as u32, "counted_tokens": counted as u32}),
        &cut,
    )
    .into_error())
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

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
