//! `delayed-ack`: on a reused connection, a small write waits for the acknowledgement of the one before.

use crate::analysis::findings::prelude::*;

rule!("delayed-ack", EachLoad(judge), experiments: &[Connections], harms: &[Waits]);

/// Linux holds an acknowledgement back for at least 40 ms, and other systems for up to 200.
pub const FLOOR_MS: f64 = 38.0;
const LONGEST_PENALTY_MS: f64 = 220.0;
/// Less is what a connection's set-up varies by.
const PENALTY: Size = Size { factor: SLIGHT, ms: 6.0 };

fn judge(scope: &Scope) -> Outcome {
    let lone = scope.of(&[Connections]).those(is_lone);
    let model = lone.iter().find(|own| own.plan.load.new_connections).ok_or("no connection was new")?;
    let steps = lone.those(|step| is_same_work(step, model));
    let by_last = |absent| until(scope, &steps, "last", last_output_ms).or(Err(absent));
    until(scope, &steps, "first", first_output_ms).or_else(by_last)
}

fn until(scope: &Scope, steps: &[&Step], output: &str, time_ms: fn(&Record) -> Option<f64>) -> Outcome {
    let [new, reused] = [true, false].map(|is_new| {
        // A connection's first exchange is acknowledged at once.
        let own = |step| finished(step).skip(1).filter(|record| is_new || record.connection == Reuse::Ready);
        let steps = steps.those(|step| step.plan.load.new_connections == is_new);
        steps.each(|step| quantile(own(step).filter_map(time_ms), QUICK))
    });
    let effect = Effect::contrast(&new, &reused, noise(scope));
    let effect = effect.ok_or("the server does not keep connections open")?;
    let [on_new, on_reused] = effect.in_words();
    let seen = format!("{on_reused} to its {output} token on a reused connection, and {on_new} on a new one");
    // The wait is the same each time and however long a request takes, whereas noise grows with it.
    let is_always_there = least(reused) >= Some(FLOOR_MS.max(PENALTY.over(effect.usual_ms)));
    if !is_always_there || effect.added_ms() > LONGEST_PENALTY_MS {
        pass!("{seen}");
    }
    effect.decide(PENALTY, &seen)?;
    rule_out_lag(steps, |step| was_late(step, effect.added_ms()))?;
    let message = format!(
        "A tiny request took {seen}. The server's socket holds a small write until the last is acknowledged \
         (Nagle's algorithm), and the client's system delays that acknowledgement."
    );
    let advice = "Set TCP_NODELAY on the sockets that the server or its proxy accepts (nginx: `tcp_nodelay on`; \
                  axum: ListenerExt::tap_io).";
    let evidence = json!({"reused_ms": effect.slow_ms, "new_ms": effect.usual_ms});
    Ok(Finding::new(message, advice, evidence, steps).costing(effect.share(), "a tiny request's time"))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    #[test]
    fn a_floor_counts_only_where_new_connections_escape_it() {
        let [mut quick, mut slow] = [11, 42].map(|ms| [41, ms].map(|ms| in_turn(8, 32, 2, |_, n| ms + n)));
        (quick[1].0.load.new_connections, slow[1].0.load.new_connections) = (true, true);
        assert_snapshot!(wording(&run_of(quick)));
        assert_eq!(codes(&run_of(slow)), NOTHING);
    }
}
