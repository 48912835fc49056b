//! Ranks a grid by the server's model, so that only its best few settings are started.

use itertools::Itertools;

use super::grid;
use super::trials::Tuner;
use crate::analysis::model::{Detail, Unit, load_limit};
use crate::app::experiments::predict::{Learnt, Predictor};
use crate::app::experiments::traffic::{Source, at_rate};
use crate::app::planner::DraftPlan;
use crate::data::exit::{Failure, Result};
use crate::data::plan::{Load, Pattern};
use crate::data::tuning::{Goal, Score, Setting, Trial};
use crate::data::units::three_figures;
use crate::data::what_if::Change;

/// One to learn from, and the three best. A grid of no more is tried whole.
pub const USUAL_STARTS: usize = 4;

/// What each setting's command says of the server. Absent if they differ in anything that the model does not know.
fn changes_of(tuner: &Tuner, settings: &[Setting], block_tokens: Option<u32>) -> Option<Vec<Vec<Change>>> {
    let commands = settings.iter().map(|setting| shlex::split(&grid::fill(&tuner.template.1, setting)));
    let commands: Vec<Vec<String>> = commands.collect::<Option<_>>()?;
    let (mut changes, rests): (Vec<_>, Vec<_>) =
        commands.iter().map(|words| Change::in_command(words, block_tokens)).unzip();
    // A flag that only some have leaves the others at a default, which is not known.
    let name_the_same =
        changes.iter().map(|own| own.iter().map(|change| change.key()).collect_vec()).all_equal();
    if changes.iter().all(|own| own.contains(&Change::PrefixCache(true))) {
        changes.iter_mut().for_each(|own| own.retain(|change| *change != Change::PrefixCache(true)));
    }
    (name_the_same && rests.iter().all_equal()).then_some(changes)
}

/// The settings from the one with the widest limits, which shows the model most. Absent if it cannot rank them.
pub fn widest_first<'a>(tuner: &Tuner, settings: &'a [Setting]) -> Option<Vec<&'a Setting>> {
    let changes = changes_of(tuner, settings, None).filter(|_| settings.len() > USUAL_STARTS)?;
    let ordered = settings
        .iter()
        .zip(changes)
        .sorted_by(|a, b| b.1.partial_cmp(&a.1).unwrap_or(std::cmp::Ordering::Equal));
    Some(ordered.map(|(setting, _)| setting).collect())
}

/// From the best. Fails with the reason why the model in that run folder cannot be trusted.
pub fn predictions(tuner: &Tuner, settings: &[Setting], run: &str) -> Result<Vec<Trial>> {
    let learnt = Learnt::from_files(&[tuner.folder.join(run)], &[])?;
    if let Some(doubt) = &learnt.model.figures.fit.doubt {
        return Err(Failure::cannot_measure(doubt));
    }
    let draft = tuner.draft(&settings[0])?;
    let source = learnt.source(draft.datasets.clone());
    let mut trials = Vec::new();
    for (setting, changes) in
        settings.iter().zip(changes_of(tuner, settings, learnt.spelling.block_tokens).unwrap_or_default())
    {
        let score = match tuner.goal {
            Goal::Goodput => goodput(&learnt, &source, &draft, &changes),
            Goal::Capacity => capacity(&learnt, &source, &draft, &changes),
        };
        let score = score.unwrap_or_else(|| Score {
            missed: Some("every load".into()),
            load: draft.steps[0].load.clone(),
            ..Score::default()
        });
        trials.push(Trial {
            setting: tuner.saved(setting),
            command: tuner.command(setting),
            scores: vec![score],
            ..Trial::default()
        });
    }
    trials.sort_by(|a, b| b.scores[0].against(&a.scores[0], tuner.goal));
    Ok(trials)
}

/// At its best load. Absent if it cannot serve the requests at all.
fn goodput(learnt: &Learnt, source: &Source, draft: &DraftPlan, changes: &[Change]) -> Option<Score> {
    let mut predictor = Predictor::new(learnt, source, draft.plan(), None);
    predictor.detail = Detail::for_slos(&draft.slos);
    predictor.change(changes);
    draft
        .steps
        .iter()
        .filter(|step| step.repeat == 0)
        .try_for_each(|step| predictor.predict(step.clone()))
        .ok()?;
    let run = predictor.finish();
    let score = |place: usize| {
        let measured_like = Score::of(&run.steps[place..=place])?;
        Some(Score {
            range: run.predicted(place)?.range.goodput_per_s,
            undecided: false,
            doubts: Vec::new(),
            ..measured_like
        })
    };
    (0..run.steps.len()).filter_map(score).max_by(|a, b| a.against(b, Goal::Goodput))
}

fn capacity(learnt: &Learnt, source: &Source, draft: &DraftPlan, changes: &[Change]) -> Option<Score> {
    let (model, template) = (learnt.model.with(changes, learnt.spelling.is_dynamo).model, &draft.steps[0]);
    let unit = Unit::of(&template.load.pattern);
    let limit = load_limit(&model, &draft.slos, unit, &|run| source.at_unit_rate(template, run))?;
    let pattern = match unit {
        Unit::Users => Pattern::closed((limit.safe as u32).max(1)),
        Unit::SessionsASecond => at_rate(&template.load.pattern, three_figures(limit.safe)),
    };
    Some(Score {
        load: Load { pattern, ..Load::default() },
        range: Some([limit.safe, limit.highest]),
        ..Score::default()
    })
}
