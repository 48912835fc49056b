//! For any workload, stream and page of counters, the figures are the truth, and a planted lie is raised.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::model::{Model, Work, input_and_cached, lookups, total};
use crate::analysis::findings::fixtures::codes;
use crate::analysis::run::Run;
use crate::analysis::stats::Subject;

/// The preflight's requests, by which it sizes the prompts.
const PROBES: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Told {
    Always,
    OnlyHits,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    VllmRequests,
    VllmLookups,
    Sglang,
    LlamaCpp,
}

#[derive(Clone, Debug)]
struct Case {
    flags: String,
    told: Told,
    layout: Layout,
    has_page: bool,
    engines: usize,
    /// What each engine had served before.
    lifetime: u64,
    tokens_a_chunk: u64,
    reasoning_quarters: u64,
}

fn any_case() -> impl Strategy<Value = Case> {
    let workload =
        (1..5_u32, 8..12_u32, 1..4_u32, 150..400_u32, 0..100_u32, 1..=100_u32, 20..40_u32, any::<u16>());
    let flags = workload.prop_map(|(users, sessions, turns, input, prefix, share, output, seed)| {
        format!(
            "-c {users} -n {} --turns {turns} --input-tokens {input}..{} --shared-prefix {} --prefix-share {share}% \
             --output-tokens {output}..60 --seed {seed}",
            sessions * turns,
            input + 50,
            prefix + 1
        )
    });
    let told = prop::sample::select(&[Told::Always, Told::OnlyHits, Told::Never]);
    let layout =
        prop::sample::select(&[Layout::VllmRequests, Layout::VllmLookups, Layout::Sglang, Layout::LlamaCpp]);
    (flags, told, layout, any::<bool>(), 1..4_usize, 0..1_000_000_u64, 1..4_u64, 0..4_u64).prop_map(
        |(flags, told, layout, has_page, engines, lifetime, tokens_a_chunk, reasoning_quarters)| Case {
            flags,
            told,
            layout,
            has_page,
            engines,
            lifetime,
            tokens_a_chunk,
            reasoning_quarters,
        },
    )
}

impl Case {
    fn page(&self, served: &[Work]) -> String {
        let of_engine = |engine: usize| {
            let own: Vec<Work> = served.iter().copied().skip(engine).step_by(self.engines).collect();
            let (input, cached) = input_and_cached(&own);
            let (input, cached) = (input + self.lifetime, cached + self.lifetime / 3);
            let page = match self.layout {
                // Its lookups are repeated, and play no part.
                Layout::VllmRequests => format!(
                    "vllm:prompt_tokens_total {input}\nvllm:prompt_tokens_cached_total {cached}\n{}",
                    lookups((3 * input, 2 * cached))
                ),
                Layout::VllmLookups => {
                    let external = lookups((input - cached / 2, cached - cached / 2));
                    lookups((input, cached / 2)) + &external.replace("vllm:", "vllm:external_")
                }
                Layout::Sglang => format!(
                    "sglang:cache_hit_rate 0.99\nsglang:prompt_tokens_total {input}\nsglang:cached_tokens_total {cached}\n"
                ),
                Layout::LlamaCpp => format!(
                    "llamacpp:prompt_tokens_total {}\nllamacpp:prompt_tokens_cached_total {cached}\n",
                    input - cached
                ),
            };
            let of_rank = |rank| page.replace(' ', &format!("{{worker=\"{engine}\",tp_rank=\"{rank}\"}} "));
            (0..2).map(of_rank).collect::<String>()
        };
        (0..self.engines).map(of_engine).collect()
    }

    fn model(&self) -> Model {
        let (told, case) = (self.told, self.clone());
        let is_told = move |cached: &u64| told == Told::Always || (told == Told::OnlyHits && *cached > 0);
        let model = Model {
            tokens_a_chunk: self.tokens_a_chunk,
            reasoning_quarters: self.reasoning_quarters,
            ..Model::telling(move |_, work| Work { cached: work.cached.filter(is_told), ..work })
        };
        if self.has_page { model.publishing(move |_, served| case.page(served)) } else { model }
    }

    fn measure(&self, model: &Model) -> Run {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(model.measure(&self.flags))
    }
}

#[derive(Clone, Copy, Debug)]
enum Lie {
    OutputTripled,
    OutputCut,
    InputTripled,
    AllCached,
    CountersFall,
    HalfThePage,
    OthersOnThePage,
    AllHitOnThePage,
}

const LIES: [Lie; 8] = [
    Lie::OutputTripled,
    Lie::OutputCut,
    Lie::InputTripled,
    Lie::AllCached,
    Lie::CountersFall,
    Lie::HalfThePage,
    Lie::OthersOnThePage,
    Lie::AllHitOnThePage,
];

impl Lie {
    /// A lie in replies begins after the preflight. One on the page is the only word on the cache.
    fn plant(self, case: &Case) -> (Model, Subject) {
        let in_replies = |lie: fn(Work) -> Work| {
            let honest = case.model();
            let usage = honest.usage.clone();
            let lying = move |number, work| {
                if number < PROBES { usage(number, work) } else { lie(usage(number, work)) }
            };
            Model { usage: Arc::new(lying), ..honest }
        };
        let on_the_page = |lie: fn(usize, Work) -> Work| {
            let case = Case { told: Told::Never, ..case.clone() };
            case.model().publishing(move |reading, served| {
                case.page(&served.iter().map(|work| lie(reading, *work)).collect::<Vec<_>>())
            })
        };
        match self {
            Self::OutputTripled => {
                (in_replies(|work| Work { output: 3 * work.output, ..work }), Subject::OutputTokens)
            }
            Self::OutputCut => {
                (in_replies(|work| Work { output: 1, reasoning: 0, ..work }), Subject::OutputTokens)
            }
            Self::InputTripled => {
                (in_replies(|work| Work { input: 3 * work.input, ..work }), Subject::InputTokens)
            }
            Self::AllCached => {
                (in_replies(|work| Work { cached: Some(work.input), ..work }), Subject::CacheHits)
            }
            Self::CountersFall => {
                (on_the_page(|reading, work| scaled(work, (reading % 2) as f64)), Subject::ServerMetrics)
            }
            Self::HalfThePage => (on_the_page(|_, work| scaled(work, 0.5)), Subject::ServerMetrics),
            Self::OthersOnThePage => (on_the_page(|_, work| scaled(work, 2.0)), Subject::ServerMetrics),
            Self::AllHitOnThePage => {
                (on_the_page(|_, work| Work { cached: Some(work.input), ..work }), Subject::CacheHits)
            }
        }
    }
}

fn scaled(work: Work, by: f64) -> Work {
    let scale = |tokens: u64| (tokens as f64 * by) as u64;
    Work { input: scale(work.input), cached: work.cached.map(scale), ..work }
}

proptest! {
    #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(22), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_figures_agree_with_each_other_and_with_the_truth(case in any_case()) {
        let model = case.model();
        let run = case.measure(&model);
        let (step, served) = (&run.steps[0].summary, model.served_in(&run));
        let ((input, cached), output) = (input_and_cached(&served), total(&served, |work| work.output));
        prop_assert_eq!(&step.disagreements, &[]);
        prop_assert!(!codes(&run).contains(&"prefix-cache-hit"));
        prop_assert_eq!((step.input_tokens, step.output_tokens), (Some(input), Some(output)));
        prop_assert!((step.output_tokens_per_s.unwrap() * step.duration_s.unwrap() - output as f64).abs() < 1e-6);

        let rate = cached as f64 / input as f64;
        let is_told = case.told == Told::Always || (case.told == Told::OnlyHits && cached > 0);
        prop_assert_eq!(step.cache_hit_rate, (is_told || case.has_page).then_some(rate));
        prop_assert_eq!(step.server.and_then(|server| server.prefix_hit_rate), case.has_page.then_some(rate));
        prop_assert!(rate <= step.work.possible_cache_hit_rate.unwrap_or(0.0));
        for depth in step.work.by_depth.iter().filter(|_| is_told) {
            prop_assert!(depth.cache_hit_rate.unwrap() <= depth.possible_cache_hit_rate.unwrap());
        }
        // The first chunk's size is estimated where chunks hold several tokens.
        prop_assert!((step.latencies.tpot_ms.unwrap().mean - 10.0).abs() < 0.5);
    }

    #[test]
    fn a_planted_disagreement_is_raised_and_its_figure_withheld(case in any_case(), lie in prop::sample::select(&LIES)) {
        let (model, subject) = lie.plant(&case);
        let run = case.measure(&model);
        let step = &run.steps[0].summary;
        prop_assert!(step.disagreements.iter().any(|one| one.about == subject), "{:?}", step.disagreements);
        prop_assert!(codes(&run).contains(&"implausible-counts"));
        let is_given = match subject {
            Subject::OutputTokens => step.output_tokens_per_s.is_some() || step.latencies.tpot_ms.is_some(),
            Subject::InputTokens => step.input_tokens.is_some(),
            Subject::CacheHits | Subject::ServerMetrics => step.cache_hit_rate.is_some(),
        };
        prop_assert!(!is_given);
    }
}
