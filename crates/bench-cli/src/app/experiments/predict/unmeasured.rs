//! Where a predicted step leaves what its sources have measured, and what would measure that.

use itertools::Itertools;

use super::sources::Learnt;
use crate::analysis::model::{Changed, Excess, Reach};
use crate::data::class::ClassRequests;
use crate::data::plan::{Mode, StepPlan, TargetPlan, Workload};

/// Each way in words, and the largest of their errors. `longest` is the most tokens of a prompt with its answer.
pub fn beyond(
    reach: &Reach,
    longest: u32,
    plan: &StepPlan,
    target: &TargetPlan,
    learnt: &Learnt,
    changed: &Changed,
) -> (Vec<String>, f64) {
    let of_classes = [
        (
            target.classes.values().any(ClassRequests::names_a_priority),
            "the model serves in the order of arrival, whatever a class's priority",
        ),
        (
            !plan.workload.parts().map(|(_, own)| own.extras()).all_equal(),
            "the model spreads the cost of one class's media or grammar over all",
        ),
    ];
    let words = plan.by_class().flat_map(|own| unmeasured(&own, learnt)).chain(changed.unmeasured);
    let words =
        words.chain(of_classes.into_iter().filter_map(|(holds, words)| holds.then_some(words))).unique();
    let mut all = reach.beyond(&learnt.model.reach, &changed.model.server);
    all.extend(words.map(|words| Excess::unmeasured(words.into())));
    let refused = target.context_tokens.filter(|context| longest > *context).map(|context| {
        format!("it has requests of {longest} tokens, which the server's context of {context} would refuse")
    });
    let distance = all.iter().map(|excess| excess.error).fold(0.0, f64::max);
    (refused.into_iter().chain(all.into_iter().map(|excess| excess.words)).collect(), distance)
}

fn unmeasured(plan: &StepPlan, learnt: &Learnt) -> impl Iterator<Item = &'static str> + use<> {
    let (own, is_new) =
        (&plan.workload, |is_like: &dyn Fn(&Workload) -> bool| !learnt.workloads.iter().any(is_like));
    let file = |workload: &Workload| workload.dataset.as_ref().map(|file| file.fingerprint.clone());
    let file_has_more = own.dataset.as_ref().is_some_and(|file| {
        let holds = &file.sample.holds;
        holds.tools || holds.schemas || holds.images || holds.audio
    });
    let has_other_text = is_new(&|other| file(other) == file(own) && other.corpus == own.corpus);
    let parts = [
        (
            plan.mode == Mode::NonStream,
            "the model was learnt from streams, and knows nothing of what they cost the frontend",
        ),
        (
            own.extras().has_media && is_new(&|other| (other.images, other.audio) == (own.images, own.audio)),
            "such images or sound were not measured",
        ),
        (
            own.constraints.is_some() && is_new(&|other| other.constraints == own.constraints),
            "these tools or this schema were not measured, and answers are taken to reach their limit",
        ),
        (file_has_more && has_other_text, "the file's media, tools and schemas were not measured"),
        (
            learnt.model.server.decode.drafts.is_some() && has_other_text,
            "the server's drafts were measured on other text, which they may guess better or worse",
        ),
    ];
    parts.into_iter().filter_map(|(holds, words)| holds.then_some(words))
}

/// A short sweep that would reach as far as the step. Varied lengths tell more than equal ones.
pub fn sweep_flags(plan: &StepPlan, users: u64, longest_prompt: f64) -> String {
    let (input, output) = plan.workload.mean_lengths();
    let prefix = plan.workload.shared_prefix.map(|prefix| prefix.tokens);
    let shortest = (input / 2.0).max(prefix.map_or(1.0, |tokens| f64::from(tokens) + 1.0));
    format!(
        "--concurrency {} --requests {} --input-tokens {shortest:.0}..{:.0} --output-tokens {:.0}..{:.0}{}",
        users.max(1),
        (2 * users).max(20),
        longest_prompt.max(shortest),
        (output / 2.0).max(1.0),
        (output * 1.5).max(1.0),
        prefix.map(|tokens| format!(" --shared-prefix {tokens}")).unwrap_or_default()
    )
}
