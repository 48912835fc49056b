//! What users do between requests, and how a step ends, against scripted servers on a simulated clock.

use serde_json::json;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::app::session::Session;
use crate::data::event::Event;
use crate::data::plan::StepPlan;
use crate::data::record::{Phase, Record};
use crate::data::timeline::StepEnd;
use crate::load::clock::Clock;
use crate::load::driver::{Drive, watched};
use crate::load::events::EventSink;
use crate::load::target::TargetSpec;
use crate::load::transport::scripted::{Script, Scripted};
use crate::load::workload::{Conversation, Conversations, Prompt};

struct Driven {
    records: Vec<Record>,
    end: StepEnd,
    panicked: bool,
}

fn prompts() -> impl Iterator<Item = Conversation> + Send {
    std::iter::repeat(Conversation { opening: Prompt::default(), ..Conversation::default() })
}

async fn drive_with(flags: &str, server: Scripted, conversations: Conversations) -> Driven {
    let plan: StepPlan = Session::simulated(flags, server.clone()).run.plan().steps[0].clone();
    let (events, endpoint) = (EventSink::default(), TargetSpec::draft_for_test(flags, server));
    let drive = Drive {
        step: 0,
        phase: Phase::Measured,
        plan,
        shard: Default::default(),
        due: None,
        endpoint: endpoint.clone().into(),
        clock: Clock::simulated(),
        events: events.clone(),
        in_flight: Default::default(),
        stop: CancellationToken::new(),
    };
    let panicked = tokio::spawn(watched(drive, conversations)).await.is_err();
    let mut entries = events.take(0, &endpoint);
    let Some(Event::End(end)) = entries.pop().map(|entry| entry.event) else { panic!("the step has no end") };
    let records = entries
        .into_iter()
        .filter_map(|entry| if let Event::Request(record) = entry.event { Some(*record) } else { None });
    Driven { records: records.collect(), end, panicked }
}

async fn drive(flags: &str, server: Scripted) -> Driven {
    drive_with(flags, server, Box::new(prompts())).await
}

fn answer() -> Script {
    Script::ok().words(100, 10, 80).done()
}

fn in_ms(records: &[Record], time: impl Fn(&Record) -> u64) -> Vec<u64> {
    records.iter().map(|record| time(record) / 1000).collect()
}

#[tokio::test(start_paused = true)]
async fn a_user_waits_as_retry_after_says() {
    let server = Scripted::new(|_, _| Script::refuse(429, "slow down").retry_after(3));
    let Driven { records, end, .. } = drive("-c 1 --duration 8s", server).await;
    assert_eq!(in_ms(&records, |record| record.start_us), [0, 3001, 6002]);
    assert_eq!(in_ms(&records, |record| record.backoff_us), [3000, 3000, 1997]);
    assert_eq!((in_ms(&records, Record::send_lateness), end.stopped), (vec![0; 3], None));
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_is_no_reason_to_give_up_but_a_used_up_quota_is() {
    let limited = |seconds| Scripted::new(move |_, _| Script::refuse(429, "slow down").retry_after(seconds));
    assert_eq!(drive("-c 50 --duration 1min", limited(10)).await.end.stopped, None);
    let end = drive("-c 1 -n 5", limited(86_400)).await.end;
    assert_eq!(
        (end.stopped.unwrap(), end.server_down),
        ("the server asks for a wait of 24.0 h".into(), None)
    );
}

#[tokio::test(start_paused = true)]
async fn the_backoff_doubles_up_to_a_limit_and_a_success_resets_it() {
    let server = Scripted::new(|post, _| if post == 4 { answer() } else { Script::refuse(503, "full") });
    let records = drive("-c 1 -n 7", server).await.records;
    assert_eq!(in_ms(&records, |record| record.backoff_us), [500, 1000, 2000, 2000, 0, 500, 0]);
    assert_eq!(records[4].ttft(), Some(100_000), "the wait is not latency");
}

#[tokio::test(start_paused = true)]
async fn a_restart_of_one_second_costs_each_user_two_requests() {
    let began = Instant::now();
    let server = Scripted::new(move |_, _| match began.elapsed().as_millis() {
        4000..5000 => Script::refuse(502, "restarting"),
        _ => answer(),
    });
    let Driven { records, end, .. } = drive("-c 4 --duration 10s", server).await;
    assert!((4..=8).contains(&records.iter().filter(|record| record.is_failed()).count()));
    assert_eq!((end.stopped, end.server_down), (None, None));
}

#[tokio::test(start_paused = true)]
async fn an_open_loop_keeps_its_schedule_through_failures() {
    let server = Scripted::new(|_, _| Script::refuse(429, "slow down").retry_after(3));
    let records = drive("--rate 10/s --arrivals constant -n 3", server).await.records;
    assert_eq!(in_ms(&records, |record| record.start_us + record.backoff_us), [0, 100, 200]);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_stays_away_is_down_and_one_that_refuses_the_request_is_not() {
    for (status, is_down) in [(502, true), (400, false)] {
        let server =
            Scripted::new(move |post, _| if post < 3 { answer() } else { Script::refuse(status, "no") });
        let end = drive("-c 1 --duration 1h", server).await.end;
        assert_eq!((end.stopped.is_some(), end.server_down.is_some()), (true, is_down));
        assert!(end.at_us < 20_000_000);
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_the_end_of_a_body_is_a_late_send_and_is_not_repeated_in_vain() {
    for (held_ms, late_ms) in [(5, [0, 5, 5, 5]), (2000, [0, 20, 0, 0])] {
        let server = Scripted::new(move |_, _| answer().raw(890 + held_ms, ": still here\n\n"));
        let records = drive("-c 1 -n 4", server).await.records;
        assert_eq!(in_ms(&records, Record::send_lateness), late_ms);
        assert!(records.windows(2).all(|pair| pair[1].planned_us == pair[0].end_us));
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_user_or_in_building_prompts_stops_the_step() {
    let server = |fails_at| {
        Scripted::new(move |post, _| {
            assert_ne!(post, fails_at, "on purpose");
            answer()
        })
    };
    let broken = |at| -> Conversations {
        Box::new(prompts().zip(0..).map(move |(conversation, place)| {
            assert_ne!(place, at, "on purpose");
            conversation
        }))
    };
    for flags in ["-c 2 -n 100", "--rate 5/s -n 100"] {
        for (server, conversations) in
            [(server(3), broken(-1)), (server(999), broken(0)), (server(999), broken(70))]
        {
            let Driven { end, panicked, .. } = drive_with(flags, server, conversations).await;
            assert!(panicked && end.stopped.unwrap().starts_with("llmbench itself failed"), "{flags}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_of_reasoning_alone_is_not_sent_back() {
    let server = Scripted::new(|_, body| {
        let roles: Vec<_> =
            body["messages"].as_array().unwrap().iter().map(|message| &message["role"]).collect();
        if json!(roles) == json!(["user"]) {
            Script::ok().chunks("reasoning", " hm", 100, 10, 5).done()
        } else {
            Script::refuse(400, "an assistant message may not be empty")
        }
    });
    let requests = Session::simulate("-c 2 -n 8 --turns 2", server).await.steps[0].summary.requests;
    assert_eq!((requests.ok, requests.failed), (8, 0));
}

#[tokio::test(start_paused = true)]
async fn a_gateway_that_lost_its_server_shortly_before_the_end_tells_of_it() {
    for (duration, is_down) in [("8s", true), ("3s", false)] {
        let server = Scripted::new(|post, _| if post < 3 { answer() } else { Script::refuse(502, "no") });
        let end = drive(&format!("-c 1 --duration {duration}"), server).await.end;
        assert_eq!((end.stopped, end.server_down.is_some()), (None, is_down));
    }
}
