use std::collections::HashSet;

use crate::data::plan::{SharedPrefix, StepPlan, WeightedModel, Workload};
use crate::data::units::{Lengths, SECOND, Span};
use crate::load::workload::{Conversation, PromptBuilder, conversations};

fn take(workload: &Workload, count: usize) -> Vec<Conversation> {
    let builder = PromptBuilder { salt: rand::random(), ..PromptBuilder::default() };
    let step = StepPlan { workload: workload.clone(), ..StepPlan::default() };
    conversations(&step, builder).take(count).collect()
}

fn start(conversation: &Conversation, words: usize) -> String {
    conversation.opening.text().split_whitespace().take(words).collect()
}

#[test]
fn a30_one_seed_repeats_lengths_but_never_text() {
    let workload = Workload { input_tokens: Some(Lengths::Uniform(20, 400)), ..Workload::default() };
    let (first, second) = (take(&workload, 200), take(&workload, 200));
    let lengths = |run: &[Conversation]| {
        run.iter().map(|c| c.opening.text().split_whitespace().count()).collect::<Vec<_>>()
    };
    assert_eq!(lengths(&first), lengths(&second));
    assert_eq!(first.iter().chain(&second).map(|c| start(c, 8)).collect::<HashSet<_>>().len(), 400);
}

#[test]
fn the_chosen_share_of_prompts_starts_with_one_of_the_prefixes() {
    let shared_prefix = Some(SharedPrefix { tokens: 50, share: 0.75, groups: 3 });
    let all = take(
        &Workload { input_tokens: Some(Lengths::Fixed(80)), shared_prefix, ..Workload::default() },
        1000,
    );
    let sharing: Vec<_> = all.iter().filter(|c| c.opening.shared_tokens == 50).collect();
    assert!((710..790).contains(&sharing.len()), "{}", sharing.len());
    assert_eq!(sharing.iter().map(|c| start(c, 50)).collect::<HashSet<_>>().len(), 3);
    assert_eq!(all.iter().map(|c| start(c, 80)).collect::<HashSet<_>>().len(), 1000);
    assert!(all.iter().all(|c| c.opening.text().split_whitespace().count() == 80));
}

#[test]
fn a25_think_times_differ_between_users_and_repeat_between_runs() {
    let workload = Workload { turns: Some(2), think_time: Span(SECOND), ..Workload::default() };
    let think_times = || take(&workload, 64).iter().map(|c| c.follow_ups[0].think_time).collect::<Vec<_>>();
    assert_eq!(think_times(), think_times());
    assert_eq!(think_times().into_iter().collect::<HashSet<_>>().len(), 64);
}

#[test]
fn models_are_mixed_by_weight() {
    let mix = [("base", 3.0), ("adapter", 1.0)]
        .map(|(model, weight)| WeightedModel { model: model.into(), weight });
    let all = take(&Workload { mix: mix.into(), ..Workload::default() }, 2000);
    let adapters = all.iter().filter(|c| c.opening.model.as_deref() == Some("adapter")).count();
    assert!((440..560).contains(&adapters), "{adapters}");
}
