//! A run's models, one for each server, and where the time of each step went.

use std::collections::BTreeMap;

use super::breakdown::Parts;
use super::fitted::Model;
use super::from_records::from_records;
use super::interference::interference_among;
use super::observed::Observed;
use crate::analysis::stats::Step;
use crate::data::header::Header;
use crate::data::model::{Breakdown, Interference, ModelFigures};

#[derive(Debug, Default)]
pub struct ModelFit {
    /// For each target. A predicted run has none.
    pub models: Vec<Option<Model>>,
    /// Those of the run's one server, or of the one that a prediction rests on.
    pub figures: Option<ModelFigures>,
    /// These two are for each step.
    pub breakdowns: Vec<Option<Breakdown>>,
    pub interference: Vec<Vec<Interference>>,
}

impl ModelFit {
    pub fn of(header: &Header, steps: &[Step]) -> Self {
        let mut explanation = Self {
            breakdowns: vec![None; steps.len()],
            interference: vec![Vec::new(); steps.len()],
            ..Self::default()
        };
        if let Some(prediction) = &header.prediction {
            for (breakdown, step) in explanation.breakdowns.iter_mut().zip(&prediction.steps) {
                *breakdown = Some(step.breakdown_ms).filter(|parts| parts.ttft.is_some());
            }
            explanation.interference =
                prediction.steps.iter().map(|step| step.interference.clone()).collect();
            return Self { figures: Some(prediction.server_model.clone()), ..explanation };
        }
        // One shard's requests are only a part of each batch.
        for target in (0..header.plan.targets.len()).filter(|_| header.plan.partial_shards().is_none()) {
            let own = steps.iter().enumerate().filter(|(_, step)| step.plan.target == target);
            let (places, observed): (Vec<usize>, Vec<Observed>) = own
                .flat_map(|(place, step)| Observed::of(step).into_iter().map(move |own| (place, own)))
                .unzip();
            let (model, parts) = from_records(&observed, &header.deployment(target)).unzip();
            let mut of_steps = BTreeMap::<usize, Parts>::new();
            for (place, parts) in places.into_iter().zip(parts.unwrap_or_default()) {
                of_steps.entry(place).or_default().merge(&parts);
            }
            for (place, parts) in of_steps {
                explanation.breakdowns[place] = Some(parts.breakdown(&steps[place].summary));
                if let Some(model) = model.as_ref().filter(|model| model.figures.fit.explains_run) {
                    let step = &steps[place];
                    explanation.interference[place] =
                        interference_among(&Observed::of(step), &model.server, &step.summary);
                }
            }
            explanation.models.push(model);
        }
        if let [Some(only)] = &explanation.models[..] {
            explanation.figures = Some(only.figures.clone());
        }
        explanation
    }
}
