//! Plays a plan through a model, and makes a run of the result.

use super::sources::Learnt;
use crate::analysis::model::{Detail, Excess, Parts, Reach, Served, play, ranges, typical_server};
use crate::analysis::run::Run;
use crate::app::experiments::traffic::Source;
use crate::data::event::{Entry, Event};
use crate::data::exit::Result;
use crate::data::folder::Folder;
use crate::data::header::{FORMAT, Header};
use crate::data::model::{PredictedStep, Prediction};
use crate::data::plan::{Load, Mode, Plan, StepPlan, Workload};
use crate::data::record::Record;
use crate::data::timeline::StepEnd;
use crate::data::units::{Micros, unix_now};

pub struct Predictor<'a> {
    pub(super) learnt: &'a Learnt,
    pub(super) source: &'a Source,
    folder: Option<&'a mut Folder>,
    pub(super) run: Run,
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
            targets: vec![target.clone()],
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
        Self { learnt, source, folder, run: Run::new(header), now: 0, least_known: None }
    }

    fn prediction(&mut self) -> &mut Prediction {
        self.run.header.prediction.get_or_insert_default()
    }

    pub fn predict(&mut self, plan: StepPlan) -> Result<()> {
        let (model, step, began) = (&self.learnt.model, self.run.steps.len(), self.now);
        let plan = StepPlan { target: 0, load: Load { warmup: 0, ..plan.load }, ..plan };
        self.run.header.plan.steps.push(plan.clone());
        let (mut figures, mut parts, mut reach, mut longest) =
            (self.run.next_step(), Parts::default(), Reach::default(), 0);
        let mut emit = |event: Event| {
            let entry = Entry { step, event };
            self.folder.as_mut().map_or(Ok(()), |folder| folder.append(&entry))?;
            figures.add(entry.event);
            Ok(())
        };
        let mut add = |served: Served| {
            let record = served.record;
            parts.add(
                &record,
                [served.waiting_ms, served.prefill_ms],
                served.work_after_first,
                &model.server.decode.costs,
                model.server.decode.tokens_per_step(),
            );
            reach.add(&record);
            longest =
                longest.max(record.input_tokens.unwrap_or(0).saturating_add(record.asked_output_tokens));
            emit(Event::Request(Box::new(as_recorded(Record { step, ..record }, &plan, began))))
        };
        let kept = self.source.kept(&plan);
        let server = typical_server(model, &|| kept.traffic())?;
        let played = play(&server, kept.traffic(), Detail::EveryChunk, &mut add)?;
        self.now = began.saturating_add(played.end_us);
        let cut_at_us = played.was_cut.then_some(self.now);
        emit(Event::End(StepEnd {
            began_us: Some(began),
            at_us: self.now,
            cut_at_us,
            unsent: played.unsent,
            ..StepEnd::default()
        }))?;

        let mut beyond = reach.at(played.peaks).beyond(&model.reach, &model.server);
        beyond.extend(unmeasured(&plan, self.learnt).map(|words| Excess { times: 1.5, words: words.into() }));
        let distance = beyond.iter().map(|excess| excess.times).fold(1.0, f64::max);
        let context = self.learnt.target.context_tokens.filter(|context| longest > *context);
        let refused = context.map(|context| {
            format!(
                "it has requests of {longest} tokens, which the server's context of {context} would refuse"
            )
        });
        let beyond = refused.into_iter().chain(beyond.into_iter().map(|excess| excess.words)).collect();
        // The judge looks at that as the step enters the run.
        self.prediction().steps.push(PredictedStep { beyond, ..PredictedStep::default() });
        self.run.push(figures);

        let summary = &self.run.steps[step].summary;
        let range = ranges(model, &server, &|| kept.traffic(), summary, distance)?;
        let doubt = [distance, range.e2e_ms.map_or(1.0, |[low, high]| high / low)];
        if self.least_known.as_ref().is_none_or(|(known, _)| doubt > *known) {
            let users = summary.concurrency.map_or(
                summary
                    .peak_in_flight
                    .min(2 * played.peaks.running as u64 * model.server.decode.workers as u64),
                u64::from,
            );
            self.least_known = Some((
                doubt,
                sweep_flags(
                    &plan,
                    users,
                    reach.prompt_tokens.min(
                        self.learnt
                            .target
                            .context_tokens
                            .map_or(f64::MAX, |context| f64::from(context) * 0.9),
                    ),
                ),
            ));
        }
        let breakdown_ms = parts.breakdown(summary);
        let predicted = &mut self.prediction().steps[step];
        (predicted.range, predicted.breakdown_ms) = (range, breakdown_ms);
        Ok(())
    }

    pub fn finish(mut self) -> Run {
        self.prediction().measure_next = self.least_known.take().map(|(_, flags)| flags);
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
fn sweep_flags(plan: &StepPlan, users: u64, longest_prompt: f64) -> String {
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
