use serde_json::Value;

use crate::data::api::{Api, LimitField};
use crate::data::exit::{Exit, Result};
use crate::load::clock::Clock;
use crate::load::endpoint::Endpoint;
use crate::load::preflight::Needs;
use crate::load::target::TargetSpec;
use crate::load::transport::scripted::{Script, Scripted};

async fn connect(
    flags: &str,
    write: impl Fn(usize, &Value) -> Script + Send + Sync + 'static,
) -> Result<Endpoint> {
    let needs = Needs { streaming: true, longest_prompt: 4000, conversations: false };
    TargetSpec::connect_for_test(flags, Scripted::new(write), needs, Clock::simulated()).await
}

fn answer(tokens: u64) -> Script {
    Script::ok().words(10, 5, tokens).usage(20, tokens).done()
}

#[tokio::test(start_paused = true)]
async fn a31_prompts_are_calibrated_on_the_servers_count() {
    let count = |words: usize| 12 + (words as f64 * 1.03).round() as u64;
    let endpoint = connect("", move |_, body| {
        let words = body["messages"][0]["content"].as_str().unwrap().split_whitespace().count();
        Script::ok().words(10, 5, 8).usage(count(words), 8).done()
    });
    let plan = endpoint.await.unwrap().plan;
    let achieved = count(plan.calibration.words_for_prompt(4000));
    assert!((3990..=4010).contains(&achieved), "{achieved}");
    assert_eq!(plan.model, "m");
}

#[tokio::test(start_paused = true)]
async fn a_constant_count_does_not_spoil_the_calibration() {
    assert_eq!(connect("", |_, _| answer(8)).await.unwrap().plan.calibration.words_for_prompt(100), 100);
}

#[tokio::test(start_paused = true)]
async fn a35_only_the_rejected_fields_are_dropped() {
    let endpoint = connect("", |_, body| {
        let unknown = body.get("ignore_eos").is_some()
            || body["stream_options"].get("continuous_usage_stats").is_some();
        if unknown { Script::refuse(422, "unexpected field") } else { answer(8) }
    });
    let dialect = endpoint.await.unwrap().plan.dialect;
    assert_eq!((dialect.ignore_eos, dialect.chunk_usage), (false, false));
    assert_eq!((dialect.stream_usage, dialect.temperature), (true, Some(0.0)));
}

#[tokio::test(start_paused = true)]
async fn a35_the_limit_that_takes_effect_is_used() {
    for (honoured, fallback) in [
        (LimitField::MaxTokens, 16),
        (LimitField::MaxCompletionTokens, 16),
        (LimitField::MaxCompletionTokens, 5000),
    ] {
        let endpoint = connect("", move |_, body| answer(body[honoured.name()].as_u64().unwrap_or(fallback)));
        assert_eq!(endpoint.await.unwrap().plan.dialect.limit_field, honoured);
    }
    let refusing =
        connect(
            "",
            |_, body| if body.get("max_tokens").is_some() { Script::refuse(400, "no") } else { answer(8) },
        );
    let dialect = refusing.await.unwrap().plan.dialect;
    assert_eq!((dialect.limit_field, dialect.ignore_eos), (LimitField::MaxCompletionTokens, true));
}

#[tokio::test(start_paused = true)]
async fn a35_a_refusal_is_shown_in_the_servers_words() {
    let failure = connect("", |_, _| Script::refuse(400, "top_k must be positive")).await.err().unwrap();
    assert_eq!(failure.exit, Exit::CannotMeasure);
    assert!(failure.message.contains("HTTP 400: top_k must be positive"), "{failure}");
}

#[tokio::test(start_paused = true)]
async fn a36_a_wrong_model_gets_the_list_of_served_ones() {
    let failure =
        connect("--url h --model typo", |_, _| Script::refuse(404, "no such model")).await.err().unwrap();
    assert!(failure.message.ends_with("It does not list --model typo. It serves: m"), "{failure}");
}

#[tokio::test(start_paused = true)]
async fn a36_a_loading_server_is_awaited_on_request() {
    let loading = || {
        let ready = tokio::time::Instant::now() + std::time::Duration::from_secs(3);
        move |_, _: &Value| {
            if tokio::time::Instant::now() < ready { Script::refuse(503, "loading model") } else { answer(8) }
        }
    };
    assert!(connect("", loading()).await.err().unwrap().message.contains("--wait"));
    assert!(connect("--wait 10s", loading()).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_model_without_a_chat_template_is_measured_through_completions() {
    let endpoint = connect("", |_, body| {
        if body.get("prompt").is_some() { answer(8) } else { Script::refuse(400, "no chat template") }
    });
    let plan = endpoint.await.unwrap().plan;
    assert_eq!((plan.api, plan.dialect.ignore_eos), (Api::OpenaiCompletions, true));
}

#[tokio::test(start_paused = true)]
async fn a_server_that_fails_now_and_then_is_still_measured() {
    assert!(
        connect("", |post, _| if post < 2 { Script::refuse(429, "slow down") } else { answer(8) })
            .await
            .is_ok()
    );
}

#[tokio::test(start_paused = true)]
async fn a_model_that_must_reason_first_is_probed_with_a_higher_limit() {
    let spent = serde_json::json!({"choices": [{"finish_reason": "length"}]});
    for too_small in [Script::refuse(400, "Raise the limit."), Script::ok().event(10, spent).done()] {
        let endpoint = connect("", move |_, body| match body["max_completion_tokens"].as_u64() {
            None => Script::refuse(400, "no max_tokens here"),
            Some(..32) => too_small.clone(),
            Some(limit) => answer(limit),
        });
        let endpoint = endpoint.await.unwrap();
        assert_eq!((endpoint.plan.dialect.ignore_eos, endpoint.costs.step_ms(1.0, 0.0)), (true, 5.0));
    }
}

#[tokio::test(start_paused = true)]
async fn two_choices_are_not_taken_for_an_ignored_limit() {
    let server = Scripted::new(|_, _| {
        let choice = |n: u64| serde_json::json!({"choices": [{"index": n % 2, "delta": {"content": " a"}}]});
        (0..16).fold(Script::ok(), |script, n| script.event(10 + n / 2, choice(n))).usage(20, 16).done()
    });
    let (flags, needs) =
        (r#"--extra-body '{"n":2}'"#, Needs { streaming: true, longest_prompt: 50, conversations: false });
    let endpoint = TargetSpec::connect_for_test(flags, server.clone(), needs, Clock::simulated()).await;
    assert!(endpoint.unwrap().plan.calibration.source.is_some());
    assert_eq!(server.posts(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_is_given_up_within_a_minute() {
    let first_after = |seconds: u64| Script::ok().words(seconds * 1000, 5, 8).usage(20, 8).done();
    let began = tokio::time::Instant::now();
    let failure = connect("", move |_, _| first_after(100)).await.err().unwrap();
    assert!(began.elapsed().as_secs() < 60 && failure.message.contains("--wait"), "{failure}");
    assert!(connect("--wait 5min", move |_, _| first_after(100)).await.is_ok());
    assert!(connect("", move |_, _| first_after(30)).await.is_ok());
    assert!(connect("", move |post, _| first_after(if post == 0 { 10_000 } else { 0 })).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_slow_server_is_not_taken_for_a_silent_one() {
    let endpoint = connect("", |_, body| {
        let words = body["messages"][0]["content"].as_str().unwrap().split_whitespace().count();
        Script::ok().words(1000, 4000, 8).usage(2 * words as u64, 8).done()
    });
    assert_eq!(endpoint.await.unwrap().plan.calibration.tokens_per_word, 2.0);
}
