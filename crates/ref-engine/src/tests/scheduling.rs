//! The scheduler with a real device, stepped by hand.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use kernels::Isa;
use proptest::prelude::*;

use super::support::{cpu_device, fixture, load};
use crate::ServeOptions;
use crate::device::{CpuDevice, Device, Limits, Step};
use crate::model::Model;
use crate::sampling::Sampler;
use crate::scheduler::{Cancel, Event, Finish, Request, Scheduler, Sink};

#[derive(Default, Clone)]
struct Answer {
    tokens: Vec<u32>,
    cached_tokens: Option<usize>,
    finish: Option<Finish>,
    cancelled: Option<Cancel>,
}

#[derive(Default, Clone)]
struct Listener(Arc<Mutex<Answer>>);

impl Listener {
    fn answer(&self) -> Answer {
        self.0.lock().unwrap().clone()
    }
}

impl Sink for Listener {
    fn send(&mut self, event: Event) {
        let mut answer = self.0.lock().unwrap();
        match event {
            Event::Started { cached_tokens, .. } => {
                assert!(answer.cached_tokens.replace(cached_tokens).is_none())
            }
            Event::Token { token, finish, .. } => {
                answer.tokens.push(token);
                answer.finish = finish;
            }
        }
    }

    fn cancelled(&self) -> Option<Cancel> {
        self.answer().cancelled
    }
}

/// The fixtures are of one size, so none would pay as another's draft model.
struct FreeDrafts<'a>(&'a mut CpuDevice);

impl Device for FreeDrafts<'_> {
    fn describe(&self) -> String {
        self.0.describe()
    }

    fn pages(&self) -> usize {
        self.0.pages()
    }

    fn execute(&mut self, step: &Step) -> Result<(), crate::Error> {
        self.0.execute(step)
    }

    fn tokens(&self) -> &[u32] {
        self.0.tokens()
    }

    fn draft_cost(&self) -> Option<f64> {
        self.0.draft_cost().map(|_| 0.0)
    }

    fn draft(&mut self, step: &Step) -> &[u32] {
        self.0.draft(step)
    }
}

struct Rig {
    scheduler: Scheduler,
    device: CpuDevice,
    step: Step,
}

impl Rig {
    fn new(model: &Model, flags: &str) -> Self {
        let options = ServeOptions::from_flags(flags).unwrap();
        let limits = Limits::new(&options, model).unwrap();
        let mut device = cpu_device(model, Isa::detect(), limits.pages(1, 1 << 16));
        if let Some(draft) = &options.drafts.draft_model {
            device.add_draft(load(&fixture(draft)).weights.as_ref().unwrap(), &model.end_tokens).unwrap();
        }
        Self {
            scheduler: Scheduler::new(&options, limits, &device, &model.end_tokens),
            device,
            step: Step::default(),
        }
    }

    fn submit_with(
        &mut self,
        prompt: &[u32],
        max_tokens: usize,
        change: impl FnOnce(&mut Request),
    ) -> Listener {
        let listener = Listener::default();
        let (prompt, arrived, sink) = (prompt.to_vec(), Instant::now(), Box::new(listener.clone()));
        let mut request = Request {
            prompt,
            max_tokens,
            min_tokens: max_tokens,
            sampler: None,
            reuses_prefix: true,
            arrived,
            sink,
        };
        change(&mut request);
        self.scheduler.submit(request);
        listener
    }

    fn submit(&mut self, prompt: &[u32], max_tokens: usize) -> Listener {
        self.submit_with(prompt, max_tokens, |_| ())
    }

    /// Returns how many rows each sequence had.
    fn step(&mut self) -> Vec<usize> {
        self.scheduler.guess(&mut FreeDrafts(&mut self.device), &mut self.step);
        self.scheduler.plan(&mut self.step, Instant::now());
        self.scheduler.audit();
        self.device.execute(&self.step).unwrap();
        self.scheduler.advance(&self.device);
        assert!(!self.scheduler.holds_spare_pages());
        self.step.layout.sequences().iter().map(|sequence| sequence.rows.len()).collect()
    }

    fn finish(&mut self) {
        while !self.scheduler.is_idle() {
            assert!(!self.step().is_empty(), "the scheduler is stuck");
        }
    }
}

fn prompt(seed: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|at| 2 + (seed * 31 + at * at * 7 + at * seed) % 280).collect()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(40))]

    #[test]
    fn a_request_gives_the_same_tokens_alone_and_in_any_company(
        jobs in prop::collection::vec((0..2u32, 0..70usize, 1..40usize, 1..30usize, any::<bool>(), 0..4usize), 1..10),
        slots in 1..5usize, chunk in 1..50usize, cells in 144..300usize,
        mode in prop::sample::select(&["", "--kv unified", "--no-chunked-prefill"]),
        file in prop::sample::select(&["llama", "qwen2/model.gguf", "mistral/model.gguf", "qwen3_moe"]),
        drafts in prop::sample::select(&["", "--speculate ngram", "--draft-model FILE"]),
    ) {
        let mode = format!("{mode} {}", drafts.replace("FILE", file));
        let model = load(&fixture(file));
        let mut shared = Rig::new(&model, &format!("--ctx 144 --slots {slots} --prefill-chunk {chunk} --kv-cells {cells} {mode}"));
        let mut pairs = Vec::new();
        for (index, (family, common, own, max_tokens, samples, pause)) in jobs.into_iter().enumerate() {
            let prompt = [prompt(family, common), prompt(10 + index as u32, own)].concat();
            let sample = |request: &mut Request| request.sampler = Sampler::new(f32::from(samples), None, 0.9, 5);
            let mut fresh = Rig::new(&model, "");
            pairs.push([&mut shared, &mut fresh].map(|rig| rig.submit_with(&prompt, max_tokens, sample)));
            fresh.finish();
            (0..pause * pause).for_each(|_| drop(shared.step()));
        }
        shared.finish();
        for [in_company, alone] in pairs {
            prop_assert_eq!(in_company.answer().finish, Some(Finish::Limit));
            prop_assert_eq!(in_company.answer().tokens, alone.answer().tokens);
        }
    }
}

#[test]
fn requests_that_outgrow_the_pool_are_preempted_and_give_the_same_tokens() {
    let modes = ["", "--kv unified", "--no-chunked-prefill", "--prefill-chunk 7"];
    for (file, mode) in
        ["llama", "mistral/model.gguf"].into_iter().flat_map(|file| modes.map(|mode| (file, mode)))
    {
        let [tight, roomy] = [144, 1000].map(|cells| {
            let mut rig = Rig::new(&load(&fixture(file)), &format!("--ctx 144 --kv-cells {cells} {mode}"));
            let listeners = [1, 2, 3, 4].map(|seed| {
                rig.submit_with(&prompt(seed, 20), 100, |request| {
                    request.sampler = Sampler::new((seed % 2) as f32, None, 1.0, 5);
                    request.reuses_prefix = seed < 4;
                })
            });
            rig.finish();
            (listeners.map(|listener| listener.answer().tokens), rig.scheduler.stats())
        });
        assert_eq!(tight.0, roomy.0, "{file} {mode}");
        assert!(tight.1.preemptions >= 3 && roomy.1.preemptions == 0, "{file} {mode}");
        assert_eq!((tight.1.prompt_tokens, tight.1.generated_tokens, tight.1.cache_usage), (80, 400, 0.0));
    }
}

#[test]
fn the_newest_request_gives_way_and_may_hang_up_while_it_waits() {
    let mut rig = Rig::new(&load(&fixture("llama")), "--ctx 64 --kv-cells 64");
    let [older, newer] = [1, 2].map(|seed| rig.submit(&prompt(seed, 31), 30));
    let queued = rig.submit(&prompt(3, 5), 1);
    assert_eq!([(); 4].map(|()| rig.step()), [vec![31, 31], vec![1, 1], vec![1], vec![1]]);
    assert_eq!([&older, &newer, &queued].map(|listener| listener.answer().tokens.len()), [4, 2, 0]);
    assert!(rig.scheduler.stats().to_prometheus("m").contains("num_preemptions_total{model_name=\"m\"} 1"));
    newer.0.lock().unwrap().cancelled = Some(Cancel::HungUp);
    assert_eq!(rig.step(), [1, 5]);
}

#[test]
fn a_unified_cache_gives_the_same_tokens_but_visits_what_idle_slots_hold() {
    let model = Model::load("builtin:tiny", None).unwrap();
    let [isolated, unified] = ["isolated", "unified"].map(|mode| -> (Vec<_>, Vec<_>) {
        let mut rig = Rig::new(&model, &format!("--slots 3 --kv {mode}"));
        let serve = |seed| {
            let listener = rig.submit(&[prompt(seed, 130), vec![9; 10]].concat(), 20);
            rig.finish();
            (listener.answer().tokens, rig.step.layout.pages().len())
        };
        (0..5).map(serve).unzip()
    });
    assert_eq!(isolated.0, unified.0);
    assert!(isolated.0.windows(2).all(|pair| pair[0] != pair[1]), "the answers ignore their context");
    assert_eq!((isolated.1, unified.1), (vec![10; 5], vec![10, 20, 30, 30, 30]));
}

#[test]
fn streams_go_on_while_a_long_prompt_is_computed_unless_chunking_is_off() {
    let rows = |flags| {
        let mut rig = Rig::new(&load(&fixture("llama")), flags);
        rig.submit(&prompt(1, 5), 50);
        rig.step();
        rig.submit(&prompt(2, 100), 50);
        rig.submit(&prompt(3, 170), 50);
        [(); 3].map(|()| rig.step())
    };
    assert_eq!(rows("--prefill-chunk 40"), [vec![1, 40], vec![1, 40], vec![1, 20, 20]]);
    assert_eq!(
        rows("--prefill-chunk 40 --no-chunked-prefill"),
        [vec![1, 100], vec![1, 1, 170], vec![1, 1, 1]]
    );
}

#[test]
fn a_prefix_is_shared_with_a_request_that_still_runs() {
    let mut rig = Rig::new(&load(&fixture("llama")), "");
    let with_prefix = |seed| [prompt(1, 70), prompt(seed, 20)].concat();
    rig.submit(&with_prefix(2), 50);
    rig.step();
    let reusing = rig.submit(&with_prefix(3), 5);
    let cold = rig.submit_with(&with_prefix(3), 5, |request| request.reuses_prefix = false);
    assert_eq!(rig.step(), [1, 26, 90]);
    rig.finish();
    assert_eq!((reusing.answer().cached_tokens, cold.answer().cached_tokens), (Some(64), Some(0)));
    assert_eq!(reusing.answer().tokens, cold.answer().tokens);
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    let mut rig = Rig::new(&load(&fixture("llama")), "");
    let [first, second] = [(); 2].map(|()| rig.submit(&prompt(1, 70), 9));
    assert_eq!(rig.step(), [70, 6]);
    rig.finish();
    assert_eq!(first.answer().tokens, second.answer().tokens);
}

#[test]
fn a_cancelled_request_leaves_its_slot_or_the_queue_at_the_next_step() {
    let mut rig = Rig::new(&load(&fixture("llama")), "--slots 1");
    let [running, waiting, next] = [1, 2, 3].map(|seed| rig.submit(&prompt(seed, 10 + seed as usize), 100));
    assert_eq!(rig.step(), [11]);
    for listener in [&running, &waiting] {
        listener.0.lock().unwrap().cancelled = Some(Cancel::HungUp);
    }
    assert_eq!(rig.step(), [13]);
    assert_eq!([running, waiting, next].map(|listener| listener.answer().tokens.len()), [1, 0, 1]);
    assert_eq!(rig.scheduler.stats().aborted, 2);
}

#[test]
fn an_end_token_ends_the_answer_unless_it_is_barred() {
    let mut model = load(&fixture("llama"));
    let answer = |model: &Model, min_tokens| {
        let mut rig = Rig::new(model, "");
        let listener = rig.submit_with(&prompt(1, 9), 8, |request| request.min_tokens = min_tokens);
        rig.finish();
        listener.answer()
    };
    let free = answer(&model, 8).tokens;
    model.end_tokens = vec![free[2]];
    let (ended, barred) = (answer(&model, 2), answer(&model, 8));
    assert_eq!((&ended.tokens[..], ended.finish), (&free[..3], Some(Finish::EndToken)));
    assert!(barred.tokens.len() == 8 && !barred.tokens.contains(&free[2]));
}

#[test]
fn drafts_change_no_token_and_are_made_only_while_they_pay() {
    let model = load(&fixture("qwen3"));
    let serve = |flags: &str, temperature: f32| {
        let mut rig = Rig::new(&model, &format!("--prefill-chunk 16 {flags}"));
        let sample = |request: &mut Request| request.sampler = Sampler::new(temperature, None, 1.0, 5);
        let listeners = [1, 2].map(|seed| rig.submit_with(&prompt(seed, 40), 200, sample));
        rig.finish();
        (listeners.map(|listener| listener.answer().tokens), rig.scheduler.stats().drafts)
    };
    for temperature in [0.0, 1.0] {
        let (plain, none) = serve("", temperature);
        let [same, other, ngram] =
            ["--draft-model qwen3", "--draft-model qwen2", "--speculate ngram"].map(|flags| {
                let (tokens, counts) = serve(flags, temperature);
                assert_eq!(tokens, plain, "{flags} at {temperature}");
                counts.unwrap()
            });
        assert_eq!(none, None);
        assert!(same[1] == same[2] && same[2] > 300, "a model guesses all of its own tokens: {same:?}");
        assert!(other[1] < 200 && other[2] < 20, "a stranger's guesses are given up: {other:?}");
        assert!(temperature == 0.0 || ngram[1] < 20, "random text is not guessed: {ngram:?}");
    }
}

#[test]
fn a_right_guess_neither_passes_the_limit_nor_an_end_token() {
    let mut model = load(&fixture("llama"));
    let answer = |model: &Model, flags: &str| {
        let mut rig = Rig::new(model, flags);
        let listener = rig.submit_with(&prompt(1, 9), 8, |request| request.min_tokens = 3);
        rig.finish();
        (listener.answer().tokens, listener.answer().finish, rig.scheduler.stats().cache_usage)
    };
    for place in [1, 4] {
        model.end_tokens = vec![answer(&model, "").0[place]];
        assert_eq!(answer(&model, "--draft-model llama"), answer(&model, ""));
    }
}
