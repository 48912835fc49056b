//! Plays a plan through a model, and makes a run of the result.

use itertools::Itertools;

use super::sources::Learnt;
use super::unmeasured::{beyond, sweep_flags};
use crate::analysis::model::{
    Changed, Detail, Fleet, Parts, Reach, Served, Traffic, TrafficExcerpt, interference_in, play, ranges,
    typical_server,
};
use crate::analysis::run::Run;
use crate::app::experiments::traffic::Source;
use crate::data::event::{Entry, Event};
use crate::data::exit::{Failure, Result};
use crate::data::folder::Folder;
use crate::data::header::{FORMAT, Header};
use crate::data::model::{PredictedStep, Prediction};
use crate::data::plan::{Load, Mode, Plan, StepPlan, TargetPlan};
use crate::data::record::Record;
use crate::data::timeline::StepEnd;
use crate::data::units::{Micros, unix_now};
use crate::data::verdict::Verdict;
use crate::data::what_if::{Change, setting_of};

pub struct Predictor<'a> {
    pub(super) learnt: &'a Learnt,
    pub(super) source: &'a Source,
    folder: Option<&'a mut Folder>,
    pub(super) run: Run,
    pub detail: Detail,
    /// The deployment on which the next steps are played.
    pub(super) changes: Vec<Change>,
    pub(super) changed: Changed,
    /// Where the next step begins on the run's clock.
    now: Micros,
    /// The step that most needs measuring: by how far it goes beyond the sources, then by how wide its range is.
    least_known: Option<([f64; 2], String)>,
}

impl<'a> Predictor<'a> {
    pub fn new(learnt: &'a Learnt, source: &'a Source, plan: Plan, folder: Option<&'a mut Folder>) -> Self {
        let Learnt { model, target, .. } = learnt;
        let plan = Plan {
            model: Some(target.model.clone()),
            // The classes are those that are to be predicted.
            targets: vec![TargetPlan {
                classes: plan.targets.first().map(|own| own.classes.clone()).unwrap_or_default(),
                ..target.clone()
            }],
            steps: Vec::new(),
            ..plan
        };
        let mut header = Header {
            format: FORMAT,
            llmbench: env!("CARGO_PKG_VERSION").into(),
            origin_unix_us: unix_now(),
            plan,
            ..Header::default()
        };
        let in_doubt = model.figures.fit.doubt.iter().map(|doubt| {
            format!("The model does not explain its source: {doubt}. Take these figures for rough guesses, and measure instead.")
        });
        header.prediction = Some(Prediction {
            sources: learnt.sources.clone(),
            server_model: model.figures.clone(),
            warnings: in_doubt.chain(learnt.warnings.iter().cloned()).collect(),
            ..Prediction::default()
        });
        let (run, changed, detail) = (Run::new(header), model.with(&[], false), Detail::EveryChunk);
        Self { learnt, source, folder, run, detail, changes: Vec::new(), changed, now: 0, least_known: None }
    }

    pub fn change(&mut self, changes: &[Change]) {
        (self.changes, self.changed) =
            (changes.into(), self.learnt.model.with(changes, self.learnt.spelling.is_dynamo));
    }

    fn prediction(&mut self) -> &mut Prediction {
        self.run.header.prediction.get_or_insert_default()
    }

    pub fn predict(&mut self, plan: StepPlan) -> Result<()> {
        self.predict_on(plan, None)
    }

    pub(super) fn predict_on(&mut self, plan: StepPlan, fleet: Option<&Fleet>) -> Result<()> {
        let (mut model, step, began) = (self.changed.model.clone(), self.run.steps.len(), self.now);
        fleet.inspect(|fleet| model.server = model.server.with_replicas(fleet.fixed));
        let changes = self.changes.iter().map(|change| format!("{}={change}", change.key())).join(" ");
        let label = Some(plan.label.iter().chain([&changes]).filter(|part| !part.is_empty()).join(", "));
        let (label, load) = (label.filter(|label| !label.is_empty()), Load { warmup: 0, ..plan.load });
        let plan = StepPlan { label, target: 0, load, ..plan };
        self.run.header.plan.steps.push(plan.clone());
        let (mut figures, mut parts, mut reach, mut longest) =
            (self.run.next_step(), Parts::default(), Reach::default(), 0);
        let mut emit = |event: Event| {
            let entry = Entry { step, event };
            self.folder.as_mut().map_or(Ok(()), |folder| folder.append(&entry))?;
            figures.add(entry.event);
            Ok(())
        };
        let mut add = |Served { record, waiting_ms, prefill_ms, work_after_first, .. }| {
            let decode = &model.server.decode;
            parts.add(
                &record,
                [waiting_ms, prefill_ms],
                work_after_first,
                &decode.costs,
                decode.tokens_per_step(),
            );
            reach.add(&record);
            longest =
                longest.max(record.input_tokens.unwrap_or(0).saturating_add(record.asked_output_tokens));
            check_room(&self.changes, longest)?;
            emit(Event::Request(Box::new(as_recorded(
                Record { step, predicted: true, ..record },
                &plan,
                began,
            ))))
        };
        let excerpt = TrafficExcerpt::of(self.source.traffic(&plan));
        let server = typical_server(&model, &excerpt)?;
        let traffic =
            Traffic { serving: fleet.map_or(&[], |fleet| &fleet.serving), ..self.source.traffic(&plan) };
        let played = play(&server, traffic, self.detail, &mut add)?;
        self.now = began.saturating_add(played.end_us);
        let (at_us, cut_at_us) = (self.now, played.was_cut.then_some(self.now));
        emit(Event::End(StepEnd {
            began_us: Some(began),
            at_us,
            cut_at_us,
            unsent: played.unsent,
            ..StepEnd::default()
        }))?;

        // While replicas start, the others meet more than any plan asks of them.
        let (met, mut assumes) = (reach.at(played.peaks), self.changed.assumes.clone());
        let planned = fleet.map_or(met, |fleet| fleet.reach);
        let passing = met.beyond(&planned.joined(model.reach), &server).into_iter();
        assumes.extend(
            passing.map(|excess| format!("the costs hold while replicas start and {}", excess.words)),
        );
        let (beyond, distance) =
            beyond(&planned, longest, &plan, &self.run.plan().targets[0], self.learnt, &self.changed);
        let predicted = PredictedStep {
            beyond,
            settings: setting_of(&self.changes),
            flags: self.changes.iter().filter_map(|change| change.as_flag(self.learnt.spelling)).collect(),
            layout: Some(server.layout()).filter(|layout| *layout != self.learnt.model.server.layout()),
            assumes,
            autoscaling: fleet.map(|fleet| fleet.figures.clone()),
            ..PredictedStep::default()
        };
        // The judge looks at that as the step enters the run.
        self.prediction().steps.push(predicted);
        self.run.push(figures);

        let summary = &self.run.steps[step].summary;
        let range = ranges(&model, &server, &excerpt, summary, distance)?;
        let doubt = [distance, range.e2e_ms.map_or(1.0, |[low, high]| high / low)];
        if self.least_known.as_ref().is_none_or(|(known, _)| doubt > *known) {
            let [workers, measured] = [server, self.learnt.model.server].map(|own| own.decode.workers as u64);
            let in_flight = summary
                .concurrency
                .map_or(summary.peak_in_flight.min(2 * planned.running as u64 * workers), u64::from);
            let longest =
                self.learnt.target.context_tokens.map_or(f64::MAX, |context| f64::from(context) * 0.9);
            let flags = sweep_flags(
                &plan,
                (in_flight * measured).div_ceil(workers),
                reach.prompt_tokens.min(longest),
            );
            self.least_known = Some((doubt, flags));
        }
        let (breakdown_ms, interference) =
            (parts.breakdown(summary), interference_in(&excerpt, &server, summary));
        let predicted = &mut self.prediction().steps[step];
        (predicted.range, predicted.breakdown_ms, predicted.interference) =
            (range, breakdown_ms, interference);
        Ok(())
    }

    pub fn finish(mut self) -> Run {
        self.prediction().measure_next = self.least_known.take().map(|(_, flags)| flags);
        let best =
            self.run.deployments().into_iter().next().filter(|best| best.verdict == Some(Verdict::Pass));
        self.run.header.best = best.map(|best| best.predicted.settings.clone());
        self.run.header.complete = true;
        self.run
    }
}

/// On the run's clock, and in the step's mode.
fn as_recorded(mut record: Record, plan: &StepPlan, began: Micros) -> Record {
    record.offset_us =
        (plan.load.window.is_some() || plan.load.pattern.shape().is_some()).then_some(record.planned_us);
    if plan.mode == Mode::NonStream {
        let reply = record.is_ok().then_some(record.end_us);
        (record.streamed, record.first_chunk_tokens, record.first_byte_us) = (false, None, reply);
        (record.chunks_us, record.output_tokens) =
            (reply.into_iter().collect(), record.output_tokens.filter(|_| reply.is_some()));
    }
    record.answer_us = record.chunks_us.first().copied();
    record.shift(began);
    record
}

fn check_room(changes: &[Change], request_tokens: u32) -> Result<()> {
    let is_too_small =
        |change: &&Change| matches!(change, Change::KvTokens(size) if *size < request_tokens.into());
    changes.iter().find(is_too_small).map_or(Ok(()), |size| {
        Err(Failure::usage(format!(
            "--set kv_tokens={size} is smaller than one request, which has {request_tokens} tokens with its answer"
        )))
    })
}
