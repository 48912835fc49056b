//! Whole forward passes on CUDA against the CPU. `.ci/cuda.sh` runs them through stand-ins for the driver and
//! cuBLAS; they run on a real card too.

use std::sync::Mutex;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Instant;

use kernels::{Cpu, Draw, Isa, Output};

use super::support::{assert_close, cpu_device, fixture, load};
use crate::device::{Card, CpuDevice, CudaDevice, Device, Limits, Step};
use crate::model::Model;
use crate::sampling::Sampler;
use crate::scheduler::{Cancel, Event, Request, Scheduler, Sink};
use crate::{Error, ServeOptions};

/// The logits spread over about ten. Rounding moves them from those in f32 by up to 0.035 with the GPU's f16
/// weights and inputs, and by up to 0.015 on the CPU.
const TOLERANCE: f32 = 0.05;
/// BF16 inputs keep three bits fewer.
const BF16_TOLERANCE: f32 = 0.3;

/// Runs each step on both devices, and answers with the GPU's results.
struct Twins {
    gpu: CudaDevice,
    cpu: CpuDevice,
    tolerance: f32,
}

impl Device for Twins {
    fn describe(&self) -> String {
        self.gpu.describe()
    }

    fn pages(&self) -> usize {
        self.gpu.pages()
    }

    fn execute(&mut self, step: &Step) -> Result<(), Error> {
        self.cpu.execute(step)?;
        self.gpu.execute(step)?;
        let finite = |logits: &[f32]| [logits.iter().map(|logit| logit.clamp(-1e6, 1e6)).collect()];
        for (index, &output) in step.outputs.iter().enumerate() {
            let logits = self.gpu.logits(index)?;
            assert_close(&finite(&logits), &finite(self.cpu.logits(index)), self.tolerance, "CUDA");
            let [lowest, highest] = [-1e-4, 1e-4].map(|shift| chosen_by_the_cpu(&logits, output, shift));
            assert!((lowest..=highest).contains(&self.tokens()[index]), "another token was chosen");
        }
        Ok(())
    }

    fn tokens(&self) -> &[u32] {
        self.gpu.tokens()
    }
}

/// With the draw's random number shifted, as rounding may do.
fn chosen_by_the_cpu(logits: &[f32], output: Output, shift: f32) -> u32 {
    let (mut cpu, mut token) = (Cpu::new(1, Isa::detect()).unwrap(), [0]);
    let draw = output.draw.map(|draw| Draw { share: draw.share + shift, ..draw });
    cpu.choose_tokens(logits, logits.len(), &[Output { draw, ..output }], &mut token);
    token[0]
}

struct Events(Sender<Event>);

impl Sink for Events {
    fn send(&mut self, event: Event) {
        self.0.send(event).unwrap();
    }

    fn cancelled(&self) -> Option<Cancel> {
        None
    }
}

/// Five requests through three slots: prompts in chunks beside decoding rows, a shared prefix, used pages,
/// greedy beside sampled outputs, and decoding steps that repeat and so are replayed.
fn assert_serves_like_the_cpu(model: &Model, flags: &str, tolerance: f32) {
    const OUTPUT_TOKENS: usize = 6;
    /// Closing a device waits for the whole card, which CUDA forbids while another records a graph.
    static CARD: Mutex<()> = Mutex::new(());
    let _alone = CARD.lock();
    let options =
        ServeOptions::from_flags(&format!("--slots 3 --ctx 64 --prefill-chunk 21 {flags}")).unwrap();
    let (limits, weights) = (Limits::new(&options, model).unwrap(), model.weights.as_ref().unwrap());
    let gpu =
        CudaDevice::new(Card::find(&options, weights, limits).unwrap(), weights, &model.end_tokens).unwrap();
    let mut twins = Twins { cpu: cpu_device(model, Isa::detect(), gpu.pages()), gpu, tolerance };
    let mut scheduler = Scheduler::new(&options, limits, &twins, &model.end_tokens);

    let (sender, events) = mpsc::channel();
    for (index, prompt) in [10..55, 200..201, 10..45, 100..114, 150..180].into_iter().enumerate() {
        scheduler.submit(Request {
            prompt: prompt.collect(),
            max_tokens: OUTPUT_TOKENS,
            min_tokens: OUTPUT_TOKENS - 1,
            sampler: Sampler::new(if index % 3 == 1 { 0.0 } else { 1.0 }, None, 1.0, 7),
            reuses_prefix: true,
            arrived: Instant::now(),
            sink: Box::new(Events(sender.clone())),
        });
    }
    // As in the server, the device works on another thread than the one that opened it.
    let serve = move || {
        let mut step = Step::default();
        while !scheduler.is_idle() {
            scheduler.plan(&mut step, Instant::now());
            twins.execute(&step).unwrap();
            scheduler.advance(&twins);
        }
    };
    thread::spawn(serve).join().unwrap();

    let events: Vec<_> = events.try_iter().collect();
    assert_eq!(events.iter().filter(|event| matches!(event, Event::Token { .. })).count(), 5 * OUTPUT_TOKENS);
    assert!(events.iter().any(|event| matches!(event, Event::Started { cached_tokens: 32, .. })));
}

#[test]
#[ignore = "needs a GPU or its stand-ins: .ci/cuda.sh"]
fn the_tiny_model_gives_the_cpus_logits_with_either_cache() {
    for kv in ["isolated", "unified"] {
        assert_serves_like_the_cpu(
            &Model::load("builtin:tiny", None).unwrap(),
            &format!("--kv {kv} --gpu-weights f16"),
            TOLERANCE,
        );
    }
}

#[test]
#[ignore = "needs a GPU or its stand-ins: .ci/cuda.sh"]
fn each_architecture_and_weight_format_gives_the_cpus_logits() {
    // In order: BF16, F32 with biases, Q8_0, and F16 with head norms.
    for (name, kv) in [
        ("llama", "isolated"),
        ("qwen2", "unified"),
        ("qwen2/model.gguf", "isolated"),
        ("qwen3/model.gguf", "unified"),
    ] {
        assert_serves_like_the_cpu(&load(&fixture(name)), &format!("--kv {kv} --gpu-weights f16"), TOLERANCE);
    }
}

#[test]
#[ignore = "needs a GPU or its stand-ins: .ci/cuda.sh"]
fn native_weights_give_the_cpus_logits() {
    for (name, tolerance) in [("llama", BF16_TOLERANCE), ("qwen2/model.gguf", TOLERANCE)] {
        assert_serves_like_the_cpu(&load(&fixture(name)), "--gpu-weights native", tolerance);
    }
}

#[test]
#[ignore = "needs a GPU or its stand-ins: .ci/cuda.sh"]
fn by_default_only_an_f16_file_is_computed_in_f16() {
    for (name, tolerance) in
        [("llama", BF16_TOLERANCE), ("qwen2/model.gguf", BF16_TOLERANCE), ("qwen3", TOLERANCE)]
    {
        assert_serves_like_the_cpu(&load(&fixture(name)), "", tolerance);
    }
}

#[test]
fn experts_and_drafts_are_refused_on_a_gpu_by_name() {
    for (name, flags, cause) in
        [("qwen3_moe", "", "experts run only"), ("qwen3", "--speculate ngram", "--speculate and")]
    {
        let options = ServeOptions::from_flags(&format!("--device cuda {flags}")).unwrap();
        let refusal = crate::device::open(&options, &load(&fixture(name)), None).map(drop).unwrap_err();
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
}
