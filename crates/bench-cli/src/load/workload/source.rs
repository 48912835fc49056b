//! Chooses where a step's conversations come from: classes, a script, a file or random words.

use rand::Rng;
use rand::distr::weighted::WeightedIndex;

use super::builder::PromptBuilder;
use super::conversation::{CancelAt, Conversations};
use super::file::stable_hash;
use super::lengths::{BYTES_A_TOKEN, DEFAULT_INPUT_TOKENS, DEFAULT_OUTPUT_TOKENS};
use super::replay::Replay;
use super::synthetic::Synthetic;
use crate::data::data_file::DataFile;
use crate::data::plan::{Class, Pattern, StepPlan, Workload};
use crate::data::units::{Lengths, Micros, to_seconds};
use crate::load::schedule::{Draw, seeded};

impl Workload {
    /// The requests of a conversation, on average.
    pub fn mean_turns(&self) -> f64 {
        match &self.dataset {
            _ if !self.task.generates() => 1.0,
            _ if !self.classes.is_empty() => self.parts().map(|(share, own)| share * own.mean_turns()).sum(),
            Some(file) => (file.sample.requests(self.turns) as f64 / file.kept.max(1) as f64).max(1.0),
            None => self.turns.unwrap_or(1).max(1).into(),
        }
    }

    /// The share of the requests that are of that class, or 1 for none.
    pub fn share_of_requests(&self, class: Option<&str>) -> f64 {
        let of_trace =
            |file: &DataFile| Some(*file.classes.get(class?)? as f64 / file.requests.max(1) as f64);
        let own = self.classes.iter().find(|own| Some(&*own.name) == class);
        let own = own.map(|own| own.share * own.workload.mean_turns() / self.mean_turns());
        own.or(self.dataset.as_ref().and_then(of_trace)).unwrap_or(1.0)
    }

    /// The mean over the requests of all classes.
    fn over_classes(&self, figure: fn(&Self) -> f64) -> f64 {
        self.classes
            .iter()
            .map(|class| self.share_of_requests(Some(&class.name)) * figure(&class.workload))
            .sum()
    }

    /// The wait before a request, in seconds and on average.
    pub fn mean_pause_s(&self) -> f64 {
        let turns = self.mean_turns();
        match &self.dataset {
            _ if !self.classes.is_empty() => self.over_classes(Self::mean_pause_s),
            Some(file) if self.think_time.0 == 0 => file.sample.mean_pause_s(self.max_wait),
            _ => to_seconds(self.think_time.0) * (turns - 1.0) / turns,
        }
    }

    /// A request's input and output in tokens, for estimates.
    pub fn mean_lengths(&self) -> (f64, f64) {
        if !self.classes.is_empty() {
            return (
                self.over_classes(|own| own.mean_lengths().0),
                self.over_classes(|own| own.mean_lengths().1),
            );
        }
        let scale = self.scale_lengths.unwrap_or(1.0);
        let defaults = (DEFAULT_INPUT_TOKENS.into(), DEFAULT_OUTPUT_TOKENS.into());
        let (input, output) = self.dataset.as_ref().map_or(defaults, |file| file.sample.mean_lengths());
        let (input, output) = (
            self.input_tokens.map_or(input * scale, Lengths::mean),
            self.output_tokens.map_or(output * scale, Lengths::mean),
        );
        (input * f64::from(self.batch.unwrap_or(1)), if self.task.generates() { output } else { 0.0 })
    }
}

/// The conversations of one step. The seed decides everything about them but their words.
pub fn conversations(step: &StepPlan, builder: PromptBuilder) -> Conversations {
    match WeightedIndex::new(step.workload.classes.iter().map(|class| class.share)) {
        Ok(shares) => of_classes(step, &builder, shares),
        Err(_) => of_one_workload(step, builder),
    }
}

/// Drawn at random, so that at a Poisson rate each class has Poisson arrivals of its own.
fn of_classes(step: &StepPlan, builder: &PromptBuilder, shares: WeightedIndex<f64>) -> Conversations {
    let mut next_group = 0_u32;
    let source = |class: &Class| {
        let (own, name, first_group) = (stable_hash(&class.name), class.name.clone(), next_group);
        next_group = next_group.wrapping_add(class.workload.shared_prefix.map_or(0, |prefix| prefix.groups));
        let workload = Workload { seed: step.workload.seed ^ own, ..class.workload.clone() };
        let builder =
            PromptBuilder { salt: builder.salt ^ own, pass_seed: builder.pass_seed ^ own, ..builder.clone() };
        of_one_workload(&StepPlan { workload, ..step.clone() }, builder).map(move |mut conversation| {
            conversation.prompts_mut().for_each(|prompt| prompt.class = Some(name.clone()));
            conversation
                .opening
                .prefix_group
                .iter_mut()
                .for_each(|group| *group = group.wrapping_add(first_group));
            conversation
        })
    };
    let mut sources: Vec<_> = step.workload.classes.iter().map(source).collect();
    let mut rng = seeded(step.workload.seed, step.repeat, Draw::Classes);
    Box::new(std::iter::from_fn(move || sources[rng.sample(&shares)].next()))
}

fn of_one_workload(step: &StepPlan, builder: PromptBuilder) -> Conversations {
    let constraints = step.workload.constraints.as_ref().and_then(|name| builder.datasets.constraints(name));
    let source: Conversations = match (step.load.pattern.clone(), &step.workload.dataset) {
        (Pattern::Script { arrivals }, _) => {
            let mut synthetic = Synthetic::new(step, builder);
            Box::new(arrivals.into_iter().map(move |arrival| synthetic.scripted(arrival)))
        }
        (_, Some(file)) => Box::new(Replay::new(builder.datasets.rows(file), step, builder)),
        (_, None) => Box::new(Synthetic::new(step, builder)),
    };
    let source = with_models_and_think_times(source, &step.workload, step.repeat);
    let has_prefix = step.workload.shared_prefix.is_some();
    let (task, cancel) = (step.workload.task, step.workload.cancel);
    let mut rng = seeded(step.workload.seed, step.repeat, Draw::HangUps);
    Box::new(source.map(move |mut conversation| {
        // Tools stand before every prompt. A shared prefix is judged by its own length alone.
        let opening = &mut conversation.opening;
        let tools = constraints
            .as_ref()
            .or(opening.constraints.as_ref())
            .filter(|_| !has_prefix)
            .and_then(|own| own.tools.as_ref());
        opening.shared_tokens = opening
            .shared_tokens
            .saturating_add(tools.map_or(0, |tools| tools.bytes / (BYTES_A_TOKEN - 1)) as u32);
        conversation.link_turns();
        for prompt in conversation.prompts_mut() {
            prompt.task = task;
            prompt.output_tokens = if task.generates() { prompt.output_tokens } else { 0 };
            prompt.constraints = constraints.clone().or(prompt.constraints.take());
            // In the first half, so that the answer is still under way where chunks hold several tokens.
            let last_chunk = (prompt.output_tokens / 2).max(1);
            prompt.cancel =
                cancel.filter(|cancel| rng.random::<f64>() < cancel.share).map(|cancel| match cancel.after {
                    Some(time) => CancelAt::Time(time.0),
                    None => CancelAt::Chunk(rng.random_range(1..=last_chunk)),
                });
        }
        conversation
    }))
}

/// Draws each conversation's model and think times.
fn with_models_and_think_times(source: Conversations, workload: &Workload, repeat: u32) -> Conversations {
    let mut rng = seeded(workload.seed, repeat, Draw::Choices);
    let (mix, think_time) = (workload.mix.clone(), workload.think_time.0 as f64);
    let weights = WeightedIndex::new(mix.iter().map(|model| model.weight)).ok();
    Box::new(source.map(move |mut conversation| {
        if let Some(weights) = &weights {
            let model = &mix[rng.sample(weights)].model;
            conversation.prompts_mut().for_each(|prompt| prompt.model = Some(model.clone()));
        }
        for turn in conversation.follow_ups.iter_mut().filter(|_| think_time > 0.0) {
            turn.think_time = (think_time * rng.sample::<f64, _>(rand_distr::Exp1)) as Micros;
        }
        conversation
    }))
}
