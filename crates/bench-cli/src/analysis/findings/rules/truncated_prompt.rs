//! `truncated-prompt`: the server cuts long prompts short, and answers as if it had read them.

use crate::analysis::findings::prelude::*;

rule!("truncated-prompt", EachRequest(judge), experiments: &[PromptLengths]);

/// A count below this is a placeholder, not a context.
const SMALLEST_CONTEXT: f64 = 64.0;

/// As sent and as the server counted it. Some servers leave what they had cached out of the count.
fn lengths(one: &Record) -> Option<(f64, f64)> {
    let is_new = one.input_source == Some(TokenSource::Server) && one.shared_tokens == 0;
    is_new.then_some((one.asked_input_tokens?.into(), one.input_tokens?.into()))
}

fn judge(scope: &Scope) -> Outcome {
    let steps = scope.of(&[PromptLengths]);
    let counts = all_finished(&steps).filter_map(lengths).sorted_by(|a, b| a.0.total_cmp(&b.0)).collect_vec();
    let &(sent, counted) = counts.last().ok_or("the server does not count a prompt's tokens")?;
    // The preflight has seen the count follow the prompt, and has sized the prompts by it.
    let (preflight, has_grown) = (scope.target.calibration, counted >= CLEAR * counts[0].1);
    let follows = has_grown || (preflight.source == Some(TokenSource::Server) && preflight.overhead > 0.0);
    let plateau = counts.iter().find(|shorter| sent >= NOTABLE * shorter.0 && counted <= SLIGHT * shorter.1);
    let is_short = sent > NOTABLE * counted;
    let is_cut = is_short && (plateau.is_some() || sent > SLIGHT * CLEAR * counted && !scope.is_diagnosis());
    if counted < SMALLEST_CONTEXT || !follows || !is_cut {
        let longer = all_sent(&steps).filter_map(|one| Some((one.asked_input_tokens?, fault_of(one))));
        if let Some((sent, fault)) = longer.filter(|one| one.0 > sent as u32).min_by_key(|one| one.0) {
            let is_refused = matches!(fault, Some(FaultKind::Http(_) | FaultKind::StreamError));
            require!(is_refused, "a prompt of {sent} tokens was not answered in time");
            pass!("a prompt of {sent} tokens was refused, not cut");
        }
        require!(has_grown, "the server's count does not follow the prompt");
        require!(!is_short, "the count fell short once, and was not checked again");
        pass!("a prompt of {sent} tokens was counted as {counted}");
    }
    let also = plateau.map_or(String::new(), |(sent, counted)| format!(" and {counted} in one of {sent}"));
    let message = format!(
        "The server counted {counted} tokens in a prompt of {sent}{also}, and answered without an error. It cuts \
         prompts to fit its context, so the model never sees the rest and long prompts seem faster than they are."
    );
    let (ollama, vllm) = ("OLLAMA_CONTEXT_LENGTH or num_ctx", "leave out truncate_prompt_tokens");
    let flags = settings(scope, &[(Ollama, ollama), (Tgi, "--max-input-tokens"), (Vllm, vllm)]);
    let advice = format!("Raise the context{flags}, or keep prompts below {counted} tokens.");
    let cut = steps.those(|step| finished(step).filter_map(lengths).any(|(sent, own)| sent > NOTABLE * own));
    let evidence = json!({"sent_tokens": sent as u32, "counted_tokens": counted as u32});
    Ok(Finding::new(message, advice, evidence, &cut).into_error())
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    fn counted(count: fn(u32) -> u32) -> Run {
        let record = |sent| Record { input_tokens: Some(count(sent)), ..request(0, sent, [9, 19]) };
        run_of([500, 4000, 8000].map(|sent| (closed(1, sent, 2), vec![record(sent)])))
    }

    #[test]
    fn a_plateau_is_truncation_and_a_ratio_or_a_constant_is_not() {
        assert_snapshot!(wording(&counted(|sent| sent.min(2048))));
        assert_eq!(codes(&counted(|sent| sent * 3 / 4)), NOTHING);
        assert_eq!(codes(&counted(|_| 100)), NOTHING);
    }
}
