//! Chooses where a step's conversations come from: a script, a file or random words.

use rand::Rng;
use rand::distr::weighted::WeightedIndex;

use super::builder::PromptBuilder;
use super::conversation::{Conversations, DEFAULT_INPUT_TOKENS, DEFAULT_OUTPUT_TOKENS};
use super::replay::Replay;
use super::synthetic::Synthetic;
use crate::data::plan::{Pattern, StepPlan, Workload};
use crate::data::units::{Lengths, Micros};
use crate::load::schedule::{Draw, seeded};

impl Workload {
    /// A request's input and output in tokens, for estimates.
    pub fn mean_lengths(&self) -> (f64, f64) {
        let defaults = (DEFAULT_INPUT_TOKENS.into(), DEFAULT_OUTPUT_TOKENS.into());
        let (input, output) = self.dataset.as_ref().map_or(defaults, |file| file.sample.mean_lengths());
        (self.input_tokens.map_or(input, Lengths::mean), self.output_tokens.map_or(output, Lengths::mean))
    }
}

/// The conversations of one step. The seed decides everything about them but their words.
pub fn conversations(step: &StepPlan, builder: PromptBuilder) -> Conversations {
    let source: Conversations = match (step.load.pattern.clone(), &step.workload.dataset) {
        (Pattern::Script { arrivals }, _) => {
            let mut synthetic = Synthetic::new(step, builder);
            Box::new(arrivals.into_iter().map(move |arrival| synthetic.scripted(arrival)))
        }
        (_, Some(file)) => Box::new(Replay::new(builder.datasets.rows(file), step, builder)),
        (_, None) => Box::new(Synthetic::new(step, builder)),
    };
    with_models_and_think_times(source, &step.workload, step.repeat)
}

/// Draws each conversation's model and think times.
fn with_models_and_think_times(source: Conversations, workload: &Workload, repeat: u32) -> Conversations {
    let mut rng = seeded(workload.seed, repeat, Draw::Choices);
    let (mix, think_time) = (workload.mix.clone(), workload.think_time.0 as f64);
    let weights = WeightedIndex::new(mix.iter().map(|model| model.weight)).ok();
    Box::new(source.map(move |mut conversation| {
        if let Some(weights) = &weights {
            conversation.opening.model = Some(mix[rng.sample(weights)].model.clone());
        }
        for turn in conversation.follow_ups.iter_mut().filter(|_| think_time > 0.0) {
            turn.think_time = (think_time * rng.sample::<f64, _>(rand_distr::Exp1)) as Micros;
        }
        conversation
    }))
}
