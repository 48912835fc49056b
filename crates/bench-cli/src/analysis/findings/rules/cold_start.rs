//! `cold-start`: the first request after a time of idling, or the first of its kind, is far slower than the next.

use crate::analysis::findings::prelude::*;

rule!("cold-start", EachLoad(judge), experiments: &[Rest], harms: &[Waits]);

/// A first request must take so much longer than the next to be no hiccup.
const COLD: Size = Size { factor: CLEAR * GROSS, ms: NOTICEABLE_MS };
/// Compiling for a first use takes a second or two. A longer wait is the loading of a model or a machine.
const LOADING_MS: f64 = 4000.0;
/// Many servers go to sleep after this long.
pub const USUAL_TIMEOUT: Micros = 30 * SECOND;

/// The TTFT of the step's first request, and that of the others.
fn first_and_later(step: &Step) -> Option<[f64; 2]> {
    let (first, later) = step.sample.split_first().filter(|_| is_lone(step))?;
    Some([first_output_ms(first)?, median(later.iter().filter_map(first_output_ms))?])
}

fn judge(scope: &Scope) -> Outcome {
    let rests = scope.of(&[Rest]).those(|step| step.plan.pause.0 >= SECOND && step.number() > 0);
    let rested = rests.iter().map(|step| after_a_rest(scope, step)).reduce(Outcome::or);
    let at_first = |absent| at_first_contact(scope).or_else(|| at_first_use(scope)).ok_or(absent);
    let finding = rested.unwrap_or(Err("no request followed an idle spell".into())).or_else(at_first)?;
    // Others would have kept it awake, and may have held its slots just then.
    scope.rule_out(&[&other_traffic::RULE]).map(|()| finding)
}

fn after_a_rest(scope: &Scope, step: &Step) -> Outcome {
    let [first_ms, next_ms] = first_and_later(step).ok_or("no two requests followed the idle spell")?;
    // Behind a router, each of the probes may wake a replica of its own. Or the server has simply become slow.
    let before = Checkpoint::all(scope).into_iter().rfind(|one| one.step.number() < step.number());
    let later = scope.steps.those(|other| other.number() > step.number());
    let is_awake_again = all_finished(&later).filter_map(first_output_ms).any(|ms| next_ms >= COLD.over(ms));
    let before = before.filter(|before| next_ms >= COLD.over(before.ttft_ms) && is_awake_again);
    let (others, warm_ms) = before.map_or(("the next", next_ms), |before| ("before it", before.ttft_ms));
    let [idle, first, warm] = [to_ms(step.plan.pause.0), first_ms, warm_ms].map(milliseconds);
    let seen = format!("{idle} of idling, a request took {first} to its first token, and {others} {warm}");
    // The request may just have met one of the server's pauses.
    let mut pauses = scope.only(&[LongAnswers]).into_iter().filter_map(Pauses::of).flat_map(|own| own.all);
    if first_ms < COLD.over(warm_ms) || pauses.any(|pause| first_ms - warm_ms < CLEAR * pause.ms) {
        require!(step.plan.pause.0 >= USUAL_TIMEOUT, "there was time for only {idle} of idling");
        pass!("after {seen}");
    }
    rule_out_lag(&[step], |step| has_stalled(step, first_ms))?;
    let cause = "The server goes to sleep when idle: it unloads its model, or is scaled to zero";
    Ok(finding(true, format!("After {seen}. {cause}."), [first_ms, warm_ms], "idle", &[step]))
}

/// The preflight met the server as a user does who comes after a long quiet time.
fn at_first_contact(scope: &Scope) -> Option<Finding> {
    let (&first_ms, later) = scope.notes()?.test_ttft_ms.split_first()?;
    let times = [first_ms, least(later).filter(|ms| first_ms >= COLD.over(*ms))?];
    let (is_loading, [first, next]) = (first_ms - times[1] >= LOADING_MS, times.map(milliseconds));
    let asleep = "The server was asleep or had never been used; the figures leave that wait out.";
    let cause = if is_loading { asleep } else { "Something was set up at its first use." };
    let seen = format!("The very first test request took {first} to its first token, and the next {next}. ");
    let finding = finding(is_loading && scope.is_diagnosis(), seen + cause, times, "first request", &[]);
    ((is_loading || scope.is_diagnosis()) && scope.target.serve.is_none()).then_some(finding)
}

/// Later prompts have other text, so no cache can be why they are quicker.
fn at_first_use(scope: &Scope) -> Option<Finding> {
    let shape = |step: &&&Step| step.plan.workload.input_tokens.map(|own| own.to_string());
    scope.steps.iter().unique_by(shape).filter(|step| has_equal_requests(step)).find_map(|step| {
        let times = first_and_later(step).filter(|[first, later]| *first >= COLD.over(*later) && !has_stalled(step, *first))?;
        let ([first, later], tokens) = (times.map(milliseconds), step.mean_lengths.asked_input?);
        let message = format!(
            "The first prompt of {tokens:.0} tokens took {first} to its first token, and others of that length \
             {later}. The server compiles or captures something at the first use of a shape."
        );
        (step.sample.len() > 2).then(|| finding(false, message, times, "first use", &[step]))
    })
}

fn finding(sleeps: bool, message: String, times_ms: [f64; 2], after: &str, steps: &[&Step]) -> Finding {
    let advice = if sleeps {
        "Keep one replica awake: raise the idle time or the least number of replicas, or send a small request now and then."
    } else {
        "Warm the server up before it takes traffic, and measure with --warmup."
    };
    let evidence = json!({"first_ms": times_ms[0], "later_ms": times_ms[1], "after": after});
    let finding = Finding::new(message, advice, evidence, steps).only_a_note_if(!sleeps);
    finding.costing(1.0 - times_ms[1] / times_ms[0], "that request's TTFT")
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    /// Quick probes, and after a rest those with these TTFTs. Then come requests that take `later_ms`.
    fn rested(times_ms: [u64; 4], later_ms: u64) -> Run {
        let probes = |times_ms: [u64; 4]| in_turn(4, 32, 1, |place, _| times_ms[place]);
        let (before, later) = ((Probes, probes([30; 4])), (Sizing, probes([later_ms; 4])));
        diagnosis("cold-start", [before, (Rest, after_idling(30, probes(times_ms))), later])
    }

    #[test]
    fn sleep_after_idling_is_a_warning_and_a_first_use_is_a_note() {
        assert_snapshot!(wording(&rested([2500, 30, 30, 30], 30)) + &wording(&serial([1500, 60, 58, 61])));
        // Replicas that each wake for a probe were asleep too.
        assert_eq!([30, 2500].map(|ms| codes(&rested([2500; 4], ms)).contains(&"cold-start")), [true, false]);
    }

    #[test]
    fn the_preflights_own_wait_is_evidence() {
        let mut run = serial([60, 60]);
        run.header.servers = vec![ServerNotes { test_ttft_ms: vec![9000.0, 70.0], ..ServerNotes::default() }];
        assert_eq!(run.findings()[0].evidence["first_ms"], 9000.0);
    }
}
