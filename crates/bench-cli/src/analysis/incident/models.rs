//! Picks one deployment out of a gateway's log of many models.

use itertools::Itertools;

use super::stretch::{Latency, Windows};
use crate::data::exit::{Failure, Result};
use crate::data::observed::{Grouping, Interval, Log};

/// Only the most used are searched for an incident, and listed.
const MOST_MODELS: usize = 24;

/// Leaves the models in `wanted`. Without any, it leaves the one with the worst stretch, and those that share a
/// worker with it. Where no worker is named, those share one that are slow or new at the same time.
pub fn keep_one_deployment(
    log: &mut Log,
    wanted: &[String],
    span: &Interval,
    asked: &Interval,
) -> Result<Option<String>> {
    let requests = log.started_in(span);
    let model_of = |request| log.group_of(request, Grouping::Model);
    let counts = requests
        .iter()
        .map(model_of)
        .counts()
        .into_iter()
        .sorted_by_key(|&(model, count)| (usize::MAX - count, model));
    let models = counts.collect_vec();
    let name = |model: Option<u16>| model.map_or("no model", |model| log.name(Grouping::Model, model));
    let kept: Vec<Option<u16>> = if !wanted.is_empty() {
        let find = |wanted: &String| {
            models
                .iter()
                .map(|own| own.0)
                .find(|model| name(*model) == wanted || model.is_none() && models.len() == 1)
        };
        wanted.iter().map(find).collect::<Option<_>>().ok_or_else(|| {
            let known = models.iter().take(MOST_MODELS).map(|own| name(own.0)).join(", ");
            Failure::usage(format!(
                "--model names what the log has no request for in that time; its models are {known}"
            ))
        })?
    } else if let [] | [_] = models[..] {
        models.iter().map(|own| own.0).collect()
    } else {
        let mut each = models
            .iter()
            .take(MOST_MODELS)
            .map(|&(model, count)| (model, Windows::empty(span, count as f64, 0)))
            .collect_vec();
        for request in requests {
            if let Some((_, windows)) = each.iter_mut().find(|(model, _)| *model == model_of(request)) {
                let place = windows.place(request.start);
                log.add_to(&mut windows.tallies[place], request);
            }
        }
        let found = each
            .iter()
            .rev()
            .filter_map(|(model, windows)| Some((*model, windows, windows.stretches(asked)?)));
        let worst = found.max_by(|a, b| a.2.peak.max(1.0).total_cmp(&b.2.peak.max(1.0)));
        let (worst, slow) = worst.map_or((models[0].0, None), |(model, windows, own)| {
            (model, own.slow.map(|run| windows.interval(&run)))
        });
        let workers_of = |model: Option<u16>| {
            let own =
                log.labels.iter().filter(move |labels| labels.groups[Grouping::Model as usize] == model);
            own.filter_map(|labels| labels.groups[Grouping::Worker as usize]).unique().collect_vec()
        };
        let workers = workers_of(worst);
        let suffers_too = |windows: &Windows| {
            let run = slow.as_ref().map(|slow| windows.place(slow.start)..windows.place(slow.end - 1) + 1)?;
            let others = windows.tally(&[0..run.start, run.end..windows.tallies.len()]);
            let during = Latency::of(&windows.tally(&[run]))?;
            Some(Latency::of(&others).is_none_or(|calm| during.worst(calm) >= 1.0))
        };
        let shares = |(model, windows): &&(Option<u16>, Windows)| match workers.is_empty() {
            true => *model == worst || suffers_too(windows) == Some(true),
            false => workers_of(*model).iter().any(|worker| workers.contains(worker)),
        };
        each.iter().filter(shares).map(|own| own.0).collect()
    };
    let names = kept.iter().flatten().map(|model| name(Some(*model))).join(", ");
    if kept.len() < models.len() {
        log::info!(
            "note: of the log's {} models, these are taken as one deployment: {names}; --model chooses others",
            models.len()
        );
        log.keep_models(&kept);
    }
    Ok(Some(names).filter(|names| !names.is_empty()))
}
