//! Whether a server did the same work as a rival that was asked the same. A rival shows what a step alone cannot:
//! how long a file's prompts are, how long free answers get, and that garbage is not just the model's way.

use super::garbage::flawed;
use crate::analysis::stats::{Moments, Step};
use crate::data::answer::Flaw;
use crate::data::defect::{Defect, DefectKind};
use crate::data::work_done::{MeanLength, WorkDone};

/// Sampled lengths vary, so two means must lie so many standard errors apart.
const LEAST_T_SCORE: f64 = 4.0;
/// With fewer requests, their spread is unknown.
const FEWEST_REQUESTS: u64 = 4;
/// Answers that are this many times as long as a rival's are other work.
const UNEQUAL_ANSWERS: f64 = 1.2;
/// Two tokenizers count one text within this factor, and two chat templates differ by less than so many tokens.
const UNEQUAL_PROMPTS: (f64, f64) = (1.6, 100.0);
/// A weak model writes some noise. Where this share of the answers more is noise, it is broken.
const MORE_NOISE: f64 = 0.5;

fn mean_of(lengths: Moments) -> Option<MeanLength> {
    let standard_error = (lengths.variance()? / lengths.count as f64).sqrt();
    Some(MeanLength { value: lengths.mean()?, standard_error }).filter(|_| lengths.count >= FEWEST_REQUESTS)
}

/// The two means, if the second is that many times the first, and beyond chance.
fn falls_short(own: Option<MeanLength>, rival: Option<MeanLength>, factor: f64) -> Option<[f64; 2]> {
    let (own, rival) = own.zip(rival)?;
    let chance = LEAST_T_SCORE * own.standard_error.hypot(rival.standard_error);
    (rival.value >= factor * own.value && rival.value - own.value >= chance)
        .then_some([own.value, rival.value])
}

/// Whether the `short` answers are less work than the `long` ones.
pub fn differ_beyond_chance(short: Moments, long: Moments) -> bool {
    falls_short(mean_of(short), mean_of(long), UNEQUAL_ANSWERS).is_some()
}

impl WorkDone {
    pub fn of(steps: &[&Step]) -> Self {
        // A server that does not say what it had cached may have left that out of the count.
        let whole =
            steps.iter().filter(|step| !step.shares_prefixes || step.summary.cache_hit_rate.is_some());
        let counted = steps.iter().filter(|step| step.summary.counts_tokens());
        let (noisy, answers) = flawed(steps, Flaw::Noise);
        Self {
            prompt_tokens: mean_of(whole.map(|step| &step.lengths.input).sum()),
            answer_tokens: mean_of(counted.map(|step| &step.lengths.output).sum()),
            noise_share: noisy as f64 / answers.max(FEWEST_REQUESTS) as f64,
        }
    }

    /// How this falls short of the rival's work.
    pub fn defects_against(&self, rival: &Self, allowed: &[String]) -> impl Iterator<Item = Defect> {
        let noise = (self.noise_share >= rival.noise_share + MORE_NOISE).then(|| {
            let [own, other] = [self, rival].map(|work| work.noise_share * 100.0);
            format!("{own:.0}% of the answers were noise, where another run had {other:.0}%")
        });
        let prompts = falls_short(self.prompt_tokens, rival.prompt_tokens, UNEQUAL_PROMPTS.0)
            .filter(|[own, other]| other - own > UNEQUAL_PROMPTS.1)
            .map(|[own, other]| {
                format!("the server read {own:.0} tokens of prompts that had {other:.0} in another run")
            });
        let answers = falls_short(self.answer_tokens, rival.answer_tokens, UNEQUAL_ANSWERS)
            .map(|[own, other]| format!("answers had {own:.0} tokens, where another run's had {other:.0}"));
        [
            (DefectKind::CorruptOutput, noise),
            (DefectKind::TruncatedPrompt, prompts),
            (DefectKind::UnequalOutput, answers),
        ]
        .into_iter()
        .filter_map(|(kind, detail)| Some(Defect::new(kind, detail?)))
        .filter(|defect| !defect.kind.is_among(allowed))
    }
}
