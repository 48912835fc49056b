//! Which steps of two runs measured the same thing.

use serde_json::{Value, json};

use crate::analysis::difference::{Difference, differences};
use crate::analysis::point::Point;
use crate::analysis::run::Run;
use crate::data::exit::{Failure, Result};
use crate::data::plan::TargetPlan;

impl Point<'_> {
    /// All that shapes the requests. Runs that differ here cannot be compared.
    pub fn asked(&self) -> Value {
        let mut asked = without(json!(self.plan), &["label", "target", "repeat"]);
        asked["load"] = without(asked["load"].take(), &["window"]);
        asked["temperature"] = json!(self.target.map(|target| target.dialect.temperature));
        asked["ignore_eos"] = json!(self.target.map(|target| target.dialect.ignore_eos));
        asked["session_header"] = json!(self.target.map(|target| &target.dialect.session_header));
        asked["extra_body"] = json!(self.target.map(|target| &target.extra_body));
        asked["classes"] = json!(self.target.map(|target| &target.classes));
        asked
    }

    /// The same for a verdict on a build, which another model's speed says nothing of.
    pub fn asked_of_a_build(&self) -> Value {
        let mut asked = self.asked();
        asked["model"] = json!(self.target.map(TargetPlan::model_name));
        asked
    }

    /// What may well be the subject of the comparison.
    fn served(&self) -> Value {
        without(
            json!(self.target),
            &[
                "url",
                "replicas",
                "clock_lead_s",
                "metrics_url",
                "serve",
                "dialect",
                "extra_body",
                "classes",
                "calibration",
            ],
        )
    }

    pub fn differences_from(&self, baseline: &Self) -> Vec<Difference> {
        [differences(&baseline.asked(), &self.asked()), differences(&baseline.served(), &self.served())]
            .concat()
    }
}

fn without(mut object: Value, keys: &[&str]) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|key, _| !keys.contains(&key.as_str()));
    }
    object
}

/// The baseline's points in the order of the candidate's. Fails unless they differ only in `allowed` settings.
pub fn matched<'a>(
    baseline: &'a Run,
    candidate: &[Point<'a>],
    asked: fn(&Point<'a>) -> Value,
    allowed: &[String],
) -> Result<Vec<Point<'a>>> {
    let refuse = |cause: String| Failure::usage(format!("the runs cannot be compared: {cause}"));
    let mut left: Vec<(Point, Value)> =
        Point::all(baseline).into_iter().map(|point| (point.clone(), asked(&point))).collect();
    let mut found = Vec::new();
    for point in candidate {
        let asked = asked(point);
        let compared = left.iter().enumerate().map(|(place, (other, other_asked))| {
            let mut differences = differences(other_asked, &asked);
            let distance = (differences.len(), other.plan.label != point.plan.label);
            differences.retain(|difference| !difference.is_among(allowed));
            (place, differences, distance)
        });
        let nearest = compared.min_by_key(|(_, barred, distance)| (barred.len(), *distance));
        let (place, barred, _) = nearest.ok_or_else(|| {
            refuse(format!(
                "only the candidate measured {}; give both runs the same loads and modes",
                point.title()
            ))
        })?;
        if !barred.is_empty() {
            let lines: String = barred.iter().map(|difference| format!("\n  {difference}")).collect();
            return Err(refuse(format!(
                "they differ at {}.{lines}\nMeasure both alike, or pass --allow SETTING if that difference is the subject. \
                 `llmbench compare --side-by-side` shows any runs without a verdict.",
                point.title()
            )));
        }
        found.push(left.remove(place).0);
    }
    match left.first() {
        Some((point, _)) => Err(refuse(format!(
            "only the baseline measured {}; give both runs the same loads and modes",
            point.title()
        ))),
        None => Ok(found),
    }
}
