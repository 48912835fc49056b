//! The server's gauges against the load. Counters and replies are tested with whole runs, in `app/tests/figures`.

use super::Subject;
use crate::analysis::findings::fixtures::{closed, request};
use crate::analysis::stats::{Step, StepAccumulator};
use crate::data::event::Event;
use crate::data::plan::{Pattern, Plan, StepPlan};
use crate::data::timeline::ServerSample;

/// Four streams of 100 prompt tokens each, throughout six such readings.
fn measured(plan: StepPlan, sample: ServerSample) -> Step {
    let mut step = StepAccumulator::new(&Plan { steps: vec![plan], ..Plan::default() }, 0);
    (0..4)
        .for_each(|_| step.add(Event::Request(Box::new(request(0, 100, (1..=300).map(|token| 10 * token))))));
    (0..6).for_each(|_| step.add(Event::Server(sample)));
    step.finish()
}

fn beside(sample: ServerSample) -> Step {
    measured(closed(4, 100, 300), sample)
}

#[test]
fn running_requests_match_our_own() {
    let stands = |running, prompt_tokens| {
        let step = beside(ServerSample { running: Some(running), prompt_tokens, ..ServerSample::default() });
        let stands = step.summary.server.unwrap().running.is_some();
        assert_eq!(stands, step.server_samples[0].running.is_some());
        assert_eq!(stands, step.summary.disagreements.iter().all(|one| one.about != Subject::ServerMetrics));
        stands
    };
    assert!(stands(4.0, None) && stands(4.0, Some(400.0)));
    assert!(!stands(2.0, None) && !stands(2.0, Some(200.0)), "one of two servers");
    assert!(!stands(1.0, Some(400.0)), "the gauge of one of four ranks");
    assert!(!stands(32.0, Some(400.0)), "eight ranks were added up");
    assert!(stands(32.0, Some(3200.0)) && stands(7.0, Some(400.0)), "other traffic");
}

#[test]
fn at_a_rate_an_engine_may_be_ahead_of_its_frontend() {
    let mut plan = closed(4, 100, 300);
    plan.load.pattern = Pattern::Rate { rate: "4/s".parse().unwrap(), burstiness: None };
    let sample = ServerSample { running: Some(1.0), prompt_tokens: Some(400.0), ..ServerSample::default() };
    assert_eq!(measured(plan, sample).summary.disagreements, []);
}

#[test]
fn a_share_is_at_most_all_and_the_fullest_engine_gives_the_peak() {
    let kv_use = |used, fullest_kv_use| {
        let server = beside(ServerSample { kv_use: Some(used), fullest_kv_use, ..ServerSample::default() })
            .summary
            .server;
        server.unwrap().kv_use.map(|used| (used.mean, used.max))
    };
    assert_eq!([kv_use(0.25, Some(1.0)), kv_use(87.0, None)], [Some((0.25, 1.0)), None]);
}

#[test]
fn preemptions_on_one_of_several_servers_stand_and_their_absence_does_not() {
    let preemptions = |count| {
        let sample =
            ServerSample { prompt_tokens: Some(200.0), preemptions: Some(count), ..ServerSample::default() };
        beside(sample).summary.server.unwrap().preemptions
    };
    assert_eq!([preemptions(3.0), preemptions(0.0)], [Some(3.0), None]);
}
