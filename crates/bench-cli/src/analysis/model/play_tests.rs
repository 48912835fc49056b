//! Small loads whose every time can be worked out by hand.

use super::cache::Segment;
use super::play::{Detail, Served, play};
use super::router::Routing;
use super::server::{CacheSettings, Drafts, Pool, Prompts, Server};
use super::traffic::{Call, Session, Traffic};
use crate::data::costs::Costs;
use crate::data::model::Scheduler;
use crate::data::record::{Outcome, Record};

/// A step takes 10 ms, and a prompt token 0.1 ms.
fn server() -> Pool {
    Pool::new(Costs::of_one_user(0.0, 0.1, 10.0))
}

/// Each request's chunks in milliseconds, for sessions of one call: a start in milliseconds, input and output.
fn chunks(server: &Pool, calls: &[(u64, u32, u32)]) -> Vec<Vec<u64>> {
    let session = |&(ms, input, output): &(u64, u32, u32)| Session {
        at: ms * 1000,
        calls: [Call::new(input, output)].into(),
    };
    let records = records(*server, Traffic::open(calls.iter().map(session)));
    records.iter().map(|record| record.chunks_us.iter().map(|at| (at + 500) / 1000).collect()).collect()
}

fn records(server: impl Into<Server>, traffic: Traffic) -> Vec<Record> {
    let mut records = Vec::new();
    let mut keep = |served: Served| {
        records.push(served.record);
        Ok(())
    };
    play(&server.into(), traffic, Detail::EveryChunk, &mut keep).unwrap();
    records.sort_by_key(|record| (record.index, record.turn));
    records
}

#[test]
fn a_prompt_is_split_by_the_budget_and_holds_up_a_stream() {
    let server = Pool { token_budget: 501, ..server() };
    assert_eq!(chunks(&server, &[(0, 100, 5), (25, 700, 2)]), [vec![20, 30, 90, 120, 130], vec![120, 130]]);
}

#[test]
fn planning_ahead_costs_an_arrival_one_more_step() {
    let server = Pool { plans_ahead: true, ..server() };
    assert_eq!(chunks(&server, &[(0, 100, 5), (25, 100, 1)]), [vec![20, 30, 40, 60, 70], vec![60]]);
}

#[test]
fn a_prompt_that_comes_while_the_first_is_launched_goes_before_its_second_token() {
    let server = Pool { plans_ahead: true, scheduler: Scheduler::PrefillFirst, ..server() };
    let ends = |second_us| {
        let session = |at| Session { at, calls: [Call::new(100, 3)].into() };
        let records = records(server, Traffic::open([0, second_us].into_iter().map(session)));
        Vec::from_iter(records.iter().map(|record| record.end_us / 1000))
    };
    assert_eq!([ends(100), ends(5000)], [[60, 60], [60, 70]]);
}

#[test]
fn a_request_waits_for_a_place_and_replicas_each_have_their_own() {
    let (server, calls) = (Pool { max_running: Some(1), ..server() }, [(0, 100, 2), (0, 100, 2)]);
    assert_eq!(chunks(&server, &calls), [[20, 30], [50, 60]]);
    assert_eq!(chunks(&Pool { workers: 2, ..server }, &calls), [[20, 30], [20, 30]]);
}

#[test]
fn a_full_cache_preempts_the_latest_request_unless_answers_are_reserved() {
    let (server, calls) = (
        Pool { cache: CacheSettings { tokens: Some(206), reuse: 0.0, ..server().cache }, ..server() },
        [(0, 100, 5), (0, 100, 5)],
    );
    assert_eq!(chunks(&server, &calls), [[30, 40, 50, 60, 70], [30, 40, 50, 90, 100]]);
    assert_eq!(
        chunks(&Pool { reserves_output: true, ..server }, &calls),
        [[20, 30, 40, 50, 60], [80, 90, 100, 110, 120]]
    );
}

#[test]
fn a_call_waits_for_those_before_it_and_the_deadline_cuts_off_the_rest() {
    let second =
        Call { after: vec![0], pause: 5000, shared_tokens: 100, history: Some(1), ..Call::new(200, 50) };
    let session = Session { at: 0, calls: [Call { history: Some(1), ..Call::new(100, 2) }, second].into() };
    let traffic =
        Traffic { users: Some(1), deadline: Some(70_000), ..Traffic::open(std::iter::repeat(session)) };
    let [first, second] = &records(server(), traffic)[..] else { panic!() };
    assert!(first.is_ok() && second.outcome == Outcome::CutOff);
    assert_eq!(
        (second.start_us, &second.chunks_us[..], second.end_us),
        (35_000, &[55_000, 65_000][..], 70_000)
    );
}

#[test]
fn where_prompts_go_first_the_streams_stand_still() {
    let server = Pool { scheduler: Scheduler::PrefillFirst, token_budget: 500, ..server() };
    assert_eq!(chunks(&server, &[(0, 100, 4), (25, 700, 2)]), [vec![20, 30, 130, 140], vec![120, 130]]);
}

#[test]
fn drafts_shorten_an_answer_and_leave_the_steps_as_long() {
    let server = Pool { drafts: Some(Drafts { mean: 3.0, variance: 0.0, error: 0.0 }), ..server() };
    assert_eq!(chunks(&server, &[(0, 100, 10)]), [[20, 30, 40, 50]]);
}

#[test]
fn after_drafts_end_an_answer_the_next_request_waits_for_a_spare_step() {
    let first_token = |mean, plans_ahead| {
        let drafts = Some(Drafts { mean, variance: 0.0, error: 0.0 });
        chunks(&Pool { drafts, plans_ahead, ..server() }, &[(0, 100, 2), (31, 100, 2)])[1][0]
    };
    assert_eq!([first_token(2.0, true), first_token(2.0, false), first_token(1.0, true)], [55, 51, 51]);
}

/// The hits of prompts of 100 tokens, a second apart, each with 80 of the prefix of that number.
fn hits(server: Pool, prefixes: &[u64]) -> Vec<u32> {
    let session = |(strand, second): (&u64, u64)| {
        let call = Call {
            prefix: vec![Segment { strand: *strand, tokens: 80 }],
            shared_tokens: 80,
            ..Call::new(100, 1)
        };
        Session { at: second * 1_000_000, calls: [call].into() }
    };
    let records = records(server, Traffic::open(prefixes.iter().zip(0..).map(session)));
    records.iter().map(|record| record.cached_tokens.unwrap()).collect()
}

#[test]
fn a_prefix_is_evicted_in_whole_blocks_unless_a_slower_tier_keeps_it() {
    let cache = CacheSettings { tokens: Some(160), block_tokens: 16, ..server().cache };
    assert_eq!(hits(Pool { cache, ..server() }, &[1, 1, 2, 1]), [0, 80, 0, 48]);
    let cache = CacheSettings { host_tokens: Some(1000), ..cache };
    assert_eq!(hits(Pool { cache, ..server() }, &[1, 1, 2, 1]), [0, 80, 0, 80]);
}

#[test]
fn only_a_router_that_knows_the_prefixes_finds_them_again() {
    let with = |routing| hits(Pool { workers: 2, routing, ..server() }, &[1, 1, 1]);
    assert_eq!(with(Routing::RoundRobin), [0, 0, 80]);
    assert_eq!(with(Routing::LongestPrefix { least_share: 0.3, weighs_requests: true }), [0, 80, 80]);
    assert_eq!(with(Routing::FewestTokens { to_compute: 1.0, held: 1.0 }), [0, 80, 80]);
}

#[test]
fn with_prefill_apart_prompts_queue_there_and_hold_up_no_stream() {
    let decode = Pool { prompts: Prompts::Received, ..Pool::new(Costs::of_one_user(5.0, 0.1, 10.0)) };
    let split = Server { prefill: Some(Pool { token_budget: 500, ..server() }), ..decode.into() };
    let session = |ms: u64| Session { at: ms * 1000, calls: [Call::new(500, 9)].into() };
    let records = records(split, Traffic::open([0, 1].into_iter().map(session)));
    assert_eq!([&records[0], &records[1]].map(|record| record.chunks_us[0]), [75_000, 135_000]);
    assert!(records.iter().flat_map(Record::gaps).all(|gap| gap == 10_000));
}
