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
    let needs = Needs { streaming: true, longest_prompt: 4000 };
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
