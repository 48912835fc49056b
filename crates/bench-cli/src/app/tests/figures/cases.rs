//! Ways in which real servers have told of their caches and counts.

use serde_json::{Value, json};

use super::model::{Model, Work, input_and_cached, lookups};
use crate::analysis::compare::{Comparison, Named, Terms};
use crate::analysis::findings::Severity;
use crate::analysis::findings::fixtures::codes;
use crate::analysis::run::Run;
use crate::analysis::stats::{HitSource, StepSummary, Subject};
use crate::report::{self, Colour, ComparisonFormat, Format};

const SOME_SHARE: &str =
    "-c 1 -n 20 --input-tokens 1000 --shared-prefix 800 --prefix-share 30% --output-tokens 4 --seed 1";
const ALL_SHARE: &str = "-c 1 -n 10 --input-tokens 1000 --shared-prefix 800 --output-tokens 4";
const NONE_SHARE: &str = "-c 4 -n 16 --input-tokens 200 --output-tokens 20";
const BATCHES: &str = "--api openai-embeddings --batch 4 --input-tokens 256 -c 2 -n 8";

fn figures(run: &Run) -> &StepSummary {
    &run.steps.last().unwrap().summary
}

fn percent(share: Option<f64>) -> Option<f64> {
    share.map(|share| (100.0 * share).round())
}

fn text(run: &Run) -> String {
    report::render(run, Format::Markdown, Colour::Off)
}

fn one_engine() -> Model {
    Model::silent().publishing(|_, served| lookups(input_and_cached(served)))
}

/// Asserts that `implausible-counts` is the only finding, about that and in those words.
#[track_caller]
fn assert_raised(run: &Run, about: Subject, severity: Severity, words: &str) {
    let findings = run.findings();
    assert_eq!(codes(run), ["implausible-counts"], "{findings:?}");
    assert_eq!((&findings[0].evidence["about"], findings[0].severity), (&json!(about), severity));
    assert!(findings[0].message.contains(words), "{}", findings[0].message);
    assert_eq!(figures(run).implausible_counts > 0, severity == Severity::Error);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_counts_only_its_hits_has_the_rate_of_one_that_counts_zeros() {
    let hits_only =
        Model::telling(|_, work| Work { cached: work.cached.filter(|cached| *cached > 0), ..work });
    for model in [hits_only, Model::truthful()] {
        let run = model.measure(SOME_SHARE).await;
        assert!(text(&run).contains("prefix cache hit rate 24%, of a possible 28%"), "{}", text(&run));
        assert!(run.steps[0].sample.iter().all(|record| record.cached_tokens.is_some()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_count_that_is_lost_beside_zeros_is_in_neither_half() {
    let model =
        Model::telling(|number, work| Work { cached: work.cached.filter(|_| number % 2 == 0), ..work });
    // The first of the five that have a count is the miss.
    assert_eq!(percent(figures(&model.measure(ALL_SHARE).await).cache_hit_rate), Some(64.0));
    let with_counters = Model { history: Default::default(), metrics: one_engine().metrics, ..model };
    assert_eq!(percent(figures(&with_counters.measure(ALL_SHARE).await).cache_hit_rate), Some(72.0));
}

#[tokio::test(start_paused = true)]
async fn counters_give_the_rate_where_replies_do_not() {
    let run = one_engine().measure(ALL_SHARE).await;
    assert!(text(&run).contains("prefix cache hit rate 72%, of a possible 80%, by the server's metrics"));
    assert!(report::render(&run, Format::Csv, Colour::Off).contains(",cache_hit_rate"));
    let offloading = Model::silent().publishing(|_, served| {
        let (input, cached) = input_and_cached(served);
        lookups((input, 0)) + &lookups((input, cached)).replace("vllm:", "vllm:external_")
    });
    for model in [offloading, one_engine()] {
        let run = model.measure("-c 2 -n 12 --turns 3 --input-tokens 500 --output-tokens 4").await;
        let step = figures(&run);
        assert_eq!(
            (percent(step.cache_hit_rate), step.cache_hit_source),
            (Some(49.0), Some(HitSource::Metrics))
        );
        assert_eq!(codes(&run), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn reasoning_could_hit_only_if_the_next_prompt_holds_it() {
    for (kept_reasoning, possible) in [(0, 56.0), (150, 67.0)] {
        let model = Model { reasoning_quarters: 3, kept_reasoning, ..Model::truthful() };
        let run = model
            .measure("-c 2 -n 6 --turns 3 --input-tokens 200 --turn-tokens 195 --output-tokens 200")
            .await;
        let step = figures(&run);
        let most = step.work.possible_cache_hit_rate;
        assert!((percent(most).unwrap() - possible).abs() <= 1.0, "{most:?}");
        assert!((0.0..0.02).contains(&(most.unwrap() - step.cache_hit_rate.unwrap())));
    }
}

#[tokio::test(start_paused = true)]
async fn a_cache_that_is_warm_from_an_earlier_run_or_step_flatters_nothing() {
    let document = |row: usize| (0..200).map(|word| format!("{row}-{word} ")).collect::<String>();
    let layouts: [fn(String) -> Value; 3] = [
        |text| json!({"prompt": text}),
        |text| json!({"system": text, "prompt": "Sum it up."}),
        |text| json!({"tools": [{"name": "f", "description": text, "parameters": {}}], "prompt": "Call it."}),
    ];
    for (place, layout) in layouts.into_iter().enumerate() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, (0..4).map(|row| format!("{}\n", layout(document(row)))).collect::<String>())
            .unwrap();
        let (model, flags) =
            (one_engine(), format!("--dataset {} -c 1 --output-tokens 4", file.path().display()));
        for _ in 0..2 {
            let run = model.measure(&format!("{flags} --repeats 2")).await;
            let fastest = run.steps.iter().map(|step| step.summary.latencies.ttft_ms.unwrap().min);
            assert_eq!((fastest.collect::<Vec<_>>(), codes(&run)), (vec![100.0; 2], vec![]), "{place}");
        }
        let verbatim = format!("{flags} --verbatim");
        assert_eq!(codes(&model.measure(&verbatim).await), [""; 0]);
        let warm = model.measure(&verbatim).await;
        assert!(figures(&warm).latencies.ttft_ms.unwrap().max < 30.0 && text(&warm).contains("hit rate 9"));
        // Tools have a length that only the server knows.
        assert_eq!(codes(&warm) == ["prefix-cache-hit"], place < 2);
    }
}

#[tokio::test(start_paused = true)]
async fn replicas_that_answer_the_page_in_turn_give_no_figure_of_the_server() {
    let model = Model::silent().publishing(|reading, served| {
        let (older, (input, cached)) = (reading as u64 % 2, input_and_cached(served));
        lookups((900_000 * older + input / 2, 720_000 * older + cached / 2))
            + &format!("vllm:num_preemptions_total {}", 40 * older)
    });
    let run = model.measure(NONE_SHARE).await;
    assert_raised(&run, Subject::ServerMetrics, Severity::Info, "several servers answer it");
    assert_eq!((figures(&run).server, figures(&run).cache_hit_rate), (None, None));
}

#[tokio::test(start_paused = true)]
async fn counters_that_cover_other_requests_give_no_hit_rate() {
    let one_worker = Model::silent().publishing(|_, served| {
        lookups(input_and_cached(&served.iter().copied().step_by(2).collect::<Vec<_>>()))
    });
    // A request that waits for room is looked up again at each try.
    let retrying = Model::silent().publishing(|_, served| {
        let (input, cached) = input_and_cached(served);
        lookups((input + 3 * cached, 4 * cached)) + &format!("vllm:prompt_tokens_total {input}")
    });
    for (model, words) in [(one_worker, "only some of the servers"), (retrying, "more than once")] {
        let run = model.measure(ALL_SHARE).await;
        assert_raised(&run, Subject::ServerMetrics, Severity::Info, words);
        assert_eq!(
            (figures(&run).cache_hit_rate, figures(&run).server.unwrap().prefix_hit_rate),
            (None, None)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn hits_cannot_exceed_what_could_hit() {
    // A decoding worker is handed the whole prompt, and calls it cached.
    let in_replies = Model::telling(|_, work| Work { cached: Some(work.input - 1), ..work });
    let in_counters = Model::silent().publishing(|_, served| {
        let (input, _) = input_and_cached(served);
        lookups((input, 0)) + &lookups((input, input)).replace("vllm:", "vllm:external_")
    });
    for model in [in_replies, in_counters] {
        let run = model.measure(NONE_SHARE).await;
        assert_raised(&run, Subject::CacheHits, Severity::Info, "certainly new");
        assert_eq!((figures(&run).cache_hit_rate, figures(&run).cached_tokens), (None, None));
    }
    let on_both_sides =
        Model::telling(|_, work| Work { cached: work.cached.map(|cached| 2 * cached), ..work });
    let run = on_both_sides.measure(ALL_SHARE).await;
    assert_raised(&run, Subject::CacheHits, Severity::Error, "1600 cached tokens in a prompt of 1000");
    assert_eq!(figures(&run).cache_hit_rate, None);
}

#[tokio::test(start_paused = true)]
async fn replies_that_deny_the_hits_in_the_counters_give_no_rate_and_no_miss() {
    let always_zero = Model::telling(|_, work| Work { cached: Some(0), ..work });
    let run = Model { metrics: one_engine().metrics, ..always_zero }.measure(ALL_SHARE).await;
    assert_raised(
        &run,
        Subject::CacheHits,
        Severity::Info,
        "0% of the prompt tokens as cached, and the metrics 72%",
    );
    assert_eq!(figures(&run).cache_hit_rate, None);
}

#[tokio::test(start_paused = true)]
async fn a_count_of_characters_sizes_no_prompt_and_gives_no_throughput() {
    for (flags, words) in [(BATCHES, 1024), (NONE_SHARE, 205)] {
        let model = Model::telling(|_, work| Work { input: work.prompt_chars, cached: None, ..work });
        let run = model.measure(flags).await;
        assert_raised(&run, Subject::InputTokens, Severity::Error, "for a word that is about one");
        assert_eq!((figures(&run).input_tokens, figures(&run).work.input_tokens_per_s), (None, None));
        assert!(model.served_in(&run).iter().all(|work| work.input == words));
    }
    let run = Model::silent().measure(BATCHES).await;
    assert_eq!((codes(&run), figures(&run).input_tokens), (vec![], Some(8192)));
}

#[tokio::test(start_paused = true)]
async fn a_count_of_input_fits_the_prompt_that_was_sent() {
    let first_text_only = Model::telling(|_, work| Work { input: work.input.min(256), cached: None, ..work });
    assert_raised(
        &first_text_only.measure(BATCHES).await,
        Subject::InputTokens,
        Severity::Error,
        "for 4 texts",
    );
    let placeholder = Model::telling(|_, work| Work { input: 1, cached: None, ..work });
    assert_raised(
        &placeholder.measure(ALL_SHARE).await,
        Subject::InputTokens,
        Severity::Info,
        "1 input tokens for",
    );
    let without_cached = Model::telling(|_, work| Work { input: work.input - work.cached.unwrap(), ..work });
    let run =
        without_cached.measure("-c 1 -n 10 --input-tokens 1000 --shared-prefix 320 --output-tokens 4").await;
    assert_raised(&run, Subject::InputTokens, Severity::Info, "leaves out the 320 cached");
    assert_eq!((figures(&run).cache_hit_rate, figures(&run).input_tokens), (None, None));
}

#[tokio::test(start_paused = true)]
async fn a_count_of_the_computed_tokens_alone_is_not_the_prompts() {
    let model =
        Model::telling(|_, work| Work { input: work.input - work.cached.unwrap(), cached: None, ..work });
    let run = model.measure(ALL_SHARE).await;
    assert_raised(&run, Subject::InputTokens, Severity::Info, "200 input tokens for a prompt of 1000");
    assert_eq!(figures(&run).input_tokens, None);
}

#[tokio::test(start_paused = true)]
async fn a_comparison_says_where_the_hit_rate_changed() {
    let hitting = one_engine().measure(ALL_SHARE).await;
    let missing = Model::telling(|_, work| Work { cached: Some(0), ..work }).measure(ALL_SHARE).await;
    let says = |candidate: &Run| {
        let (old, new) = (Named { name: "old", run: &hitting }, Named { name: "new", run: candidate });
        let comparison = Comparison::of_runs(vec![old], new, &Terms::default()).unwrap();
        report::render_comparison(&comparison, ComparisonFormat::Markdown, Colour::Off)
    };
    assert!(says(&missing).contains("the prefix cache hit rate went from 72% to 0%"), "{}", says(&missing));
    assert!(!says(&hitting).contains("hit rate went"));
}

#[tokio::test(start_paused = true)]
async fn a_rate_is_unknown_if_some_of_its_requests_have_no_count() {
    let model = Model::telling(|number, work| Work {
        input: if number == 5 { 0 } else { work.input },
        cached: None,
        ..work
    });
    let run = model.measure(BATCHES).await;
    assert_eq!((figures(&run).requests.ok, figures(&run).work.input_tokens_per_s), (8, None));
}
