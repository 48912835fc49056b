//! A rule, and what it looks at: the steps of one target, and the findings of its rivals there.

use std::cell::RefCell;

use super::prelude::*;
use crate::analysis::model::Model;
use crate::data::{plan::TargetPlan, server_notes::ServerNotes};

#[linkme::distributed_slice]
pub static RULES: [Rule];

/// Declares a file's `RULE` and enters it in `RULES`: its code, its `Judge`, and any further fields.
macro_rules! rule {
    ($code:literal, $judge:expr $(, $field:ident: $value:expr)*) => {
        #[linkme::distributed_slice(RULES)]
        pub static RULE: Rule = Rule { $($field: $value,)* ..Rule::new($code, $judge) };
    };
}
pub(super) use rule;

pub struct Rule {
    pub code: &'static str,
    pub(super) judge: Judge,
    /// The experiment of `diagnose` that provokes the fault, and then those that size it or rule out a rival.
    pub experiments: &'static [Experiment],
    /// Which symptoms it can account for.
    pub(super) harms: &'static [Harm],
    /// `diagnose --only` reports it whatever was asked for, as it does every rule without experiments.
    pub(super) is_always_judged: bool,
}

#[derive(Clone, Copy)]
pub enum Judge {
    WholeRun(fn(&Run) -> Vec<Finding>),
    /// It needs one target's whole load, which one shard has not seen.
    EachLoad(fn(&Scope) -> Outcome),
    EachRequest(fn(&Scope) -> Outcome),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Harm {
    /// The time to a first token.
    Waits,
    /// TPOT and throughput.
    Pace,
    /// Long gaps within an answer.
    Gaps,
    /// The figures themselves are in doubt. Such a finding comes first.
    Figures,
}

impl Rule {
    pub(super) const fn new(code: &'static str, judge: Judge) -> Self {
        Self { code, judge, experiments: &[], harms: &[], is_always_judged: false }
    }

    /// In the order of their experiments.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        RULES.iter().sorted_by_key(|rule| (rule.experiments.first(), rule.code))
    }

    /// Whether a list of codes, such as a plan's `checks`, holds it.
    pub fn is_among(&self, codes: &[String]) -> bool {
        codes.iter().any(|code| code == self.code)
    }
}

pub struct Scope<'a> {
    pub run: &'a Run,
    pub target: &'a TargetPlan,
    pub steps: Vec<&'a Step>,
    index: usize,
    fits_model: bool,
    /// Each rule runs once, however many of its rivals ask.
    known: RefCell<HashMap<&'static str, Outcome>>,
}

impl<'a> Scope<'a> {
    pub fn each(run: &'a Run) -> impl Iterator<Item = Self> {
        run.plan().targets.iter().enumerate().map(move |(index, target)| {
            let steps = run.steps.iter().filter(|step| step.plan.target == index).collect();
            Self { run, target, index, steps, fits_model: true, known: RefCell::default() }
        })
    }

    /// Between the steps of a diagnosis, where fitting the model would hold up the next.
    pub fn so_far(run: &'a Run) -> Option<Self> {
        Self::each(run).next().map(|scope| Self { fits_model: false, ..scope })
    }

    pub fn is_diagnosis(&self) -> bool {
        self.run.plan().is_diagnosis()
    }

    pub fn model(&self) -> Option<&'a Model> {
        self.fits_model.then(|| self.run.model_fit())?.models.get(self.index)?.as_ref()
    }

    pub fn notes(&self) -> Option<&'a ServerNotes> {
        self.run.header.servers.get(self.index)
    }

    /// The steps of those experiments; in any run but a diagnosis, all.
    pub fn of(&self, experiments: &[Experiment]) -> Vec<&'a Step> {
        if self.is_diagnosis() { self.only(experiments) } else { self.steps.clone() }
    }

    /// The steps of those experiments; in any run but a diagnosis, none.
    pub fn only(&self, experiments: &[Experiment]) -> Vec<&'a Step> {
        self.steps.those(|step| step.plan.experiment.is_some_and(|own| experiments.contains(&own)))
    }

    pub fn outcome(&self, rule: &Rule) -> Outcome {
        if let Some(outcome) = self.known.borrow().get(rule.code) {
            return outcome.clone();
        }
        let outcome = match rule.judge {
            EachLoad(judge) | EachRequest(judge) => judge(self),
            WholeRun(judge) => judge(self.run).pop().ok_or(Absent::Passed(String::new())),
        };
        let outcome = outcome.map(|finding| Finding { code: rule.code, ..finding });
        self.known.borrow_mut().insert(rule.code, outcome.clone());
        outcome
    }

    pub fn shows(&self, rule: &Rule) -> bool {
        matches!(self.outcome(rule), Ok(_) | Err(Absent::Lagged(_)))
    }

    /// The records cannot tell, if one of these rivals is there. No two rules may ask about each other.
    pub fn rule_out(&self, rivals: &[&Rule]) -> Result<(), Absent> {
        let rival = rivals.iter().find(|rival| self.shows(rival));
        rival.map_or(Ok(()), |rival| Err(format!("{} could explain what was seen", rival.code).into()))
    }

    pub fn rule_out_if(&self, is_ambiguous: bool, rival: &Rule) -> Result<(), Absent> {
        if is_ambiguous { self.rule_out(&[rival]) } else { Ok(()) }
    }

    /// The finding is no news about steps in which one of these was found.
    pub fn unless_told_by(&self, finding: Finding, originals: &[&Rule]) -> Outcome {
        let mut found = originals.iter().flat_map(|rule| self.outcome(rule));
        let original = found.find(|original| finding.steps.iter().all(|step| original.steps.contains(step)));
        original.map_or(Ok(finding), |original| Err(format!("{} accounts for it", original.code).into()))
    }
}
