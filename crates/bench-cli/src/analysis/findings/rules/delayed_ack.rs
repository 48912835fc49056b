//! `delayed-ack`: on a reused connection, a small write waits for the acknowledgement of the one before.

use crate::analysis::findings::prelude::*;
use crate::analysis::findings::signals::noise::noise;
use crate::data::record::Reuse;

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_load("delayed-ack", judge).tested_by(&[Connections]).harms(&[Waits]);

/// Linux holds an acknowledgement back for at least 40 ms, and other systems for up to 200.
pub const FLOOR_MS: f64 = 38.0;
const LONGEST_PENALTY_MS: f64 = 220.0;
/// Less is what a connection's set-up varies by.
const PENALTY: Size = Size { factor: SLIGHT, ms: 6.0 };

fn judge(scope: &Scope) -> Outcome {
    let mut steps = scope.of(&[Connections]);
    let model = *steps
        .iter()
        .find(|step| is_lone(step) && step.plan.load.new_connections)
        .ok_or("no requests were sent on new connections")?;
    steps.retain(|step| is_lone(step) && is_same_work(step, model));
    let judged = |output: &str, time_ms: fn(&Record) -> Option<f64>| {
        let [new, reused] = [true, false].map(|is_new| {
            // A connection's first exchange is acknowledged at once.
            let times = |step: &&Step| {
                let own = finished(step).skip(1).filter(|record| is_new || record.connection == Reuse::Ready);
                quantile(own.filter_map(time_ms), QUICK).filter(|_| step.plan.load.new_connections == is_new)
            };
            steps.iter().filter_map(times).collect::<Vec<_>>()
        });
        let effect = Effect::contrast(&new, &reused, noise(scope))
            .ok_or("the server does not keep connections open")?;
        let [on_new, on_reused] = effect.in_words();
        let seen =
            format!("{on_reused} to its {output} token on a reused connection, and {on_new} on a new one");
        // The wait is the same each time and however long a request takes, whereas noise grows with it.
        if least(reused) < Some(FLOOR_MS.max(PENALTY.over(effect.usual_ms)))
            || effect.added_ms() > LONGEST_PENALTY_MS
        {
            return passed(seen);
        }
        effect.decide(PENALTY, &seen)?;
        rule_out_lag(&steps, |step| was_late(step, effect.added_ms()))?;
        let message = format!(
            "A tiny request took {seen}. The server's socket holds a small write until the last is acknowledged \
             (Nagle's algorithm), and the client's system delays that acknowledgement."
        );
        let advice = "Set TCP_NODELAY on the sockets that the server or its proxy accepts (nginx: `tcp_nodelay on`; \
                      axum: ListenerExt::tap_io).";
        let evidence = json!({"reused_ms": effect.slow_ms, "new_ms": effect.usual_ms});
        Ok(Finding::new(message, advice, evidence, &steps).costing(effect.share(), "a tiny request's time"))
    };
    judged("first", first_output_ms).or_else(|absent| judged("last", last_output_ms).or(Err(absent)))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    fn connections(reused_ms: u64, new_ms: u64) -> Run {
        let step = |is_new, ms| {
            let mut plan = closed(1, 32, 2);
            plan.load.new_connections = is_new;
            (plan, one_after_another(8, 32, |_| vec![ms, ms + 1]))
        };
        Run::of(vec![step(false, reused_ms), step(true, new_ms)])
    }

    #[test]
    fn a_floor_counts_only_where_new_connections_escape_it() {
        insta::assert_snapshot!(wording(&connections(41, 11)));
        assert_eq!(codes(&connections(41, 42)), [""; 0]);
    }
}
