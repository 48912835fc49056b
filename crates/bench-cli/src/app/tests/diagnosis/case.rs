//! One simulated server, diagnosed and marked.

use tokio_util::sync::CancellationToken;

use crate::analysis::findings::{CheckOutcome, Finding, Severity, checklist};
use crate::analysis::run::Run;
use crate::app::experiments::diagnose::{CALIBRATION_TOKENS, Options, codes, diagnose};
use crate::app::session::Session;
use crate::app::tests::simulator::profile::{Injected, Profile, Strength, Surroundings};
use crate::app::tests::simulator::{Server, on_a_paused_clock};
use crate::data::plan::Plan;
use crate::data::units::to_seconds;
use crate::load::clock::Clock;
use crate::load::preflight::Needs;
use crate::load::target::TargetSpec;

/// With no `only`, a whole diagnosis. Also gives the simulated seconds that it took.
pub fn diagnosis(profile: &Profile, only: &[&str], options: &Options) -> (Run, f64) {
    on_a_paused_clock(async {
        let (clock, needs) = (
            Clock::simulated(),
            Needs { streaming: true, longest_prompt: CALIBRATION_TOKENS, conversations: false },
        );
        let endpoint =
            TargetSpec::connect_for_test("--url localhost:1", Server::start(profile.clone()), needs, clock);
        let checks =
            codes().filter(|code| only.is_empty() || only.contains(code)).map(str::to_owned).collect();
        let mut session =
            Session::new(Plan { checks, ..Plan::default() }, None, clock, CancellationToken::new());
        session.add_target(endpoint.await.unwrap());
        diagnose(&mut session, options).await.unwrap();
        (session.run, to_seconds(clock.now()))
    })
}

#[derive(Clone, Debug)]
pub struct Case {
    pub faults: Vec<&'static str>,
    pub strength: Strength,
    pub setting: Surroundings,
    pub seed: u64,
}

/// How one server was judged.
pub struct Marks {
    pub case: Case,
    /// Those of its faults that a finding named.
    pub named: Vec<&'static str>,
    /// Those that the checklist passed.
    pub passed: Vec<&'static str>,
    /// Warnings and errors about what the server does not have.
    pub false_alarms: Vec<&'static str>,
    pub seconds: f64,
    pub tokens: u64,
}

impl Case {
    pub fn profile(&self) -> Profile {
        let healthy = Profile::healthy(self.seed).set_in(self.setting);
        self.faults.iter().fold(healthy, |profile, fault| profile.with(fault, self.strength))
    }

    /// Prints what went wrong.
    pub fn marks(self) -> Marks {
        let profile = self.profile();
        let (run, seconds) = diagnosis(&profile, &[], &Options::default());
        let (findings, checks) = (run.findings(), checklist(&run));
        let has = |code: &&str| findings.iter().any(|finding| finding.code == *code);
        let is_passed =
            |code: &&str| checks.iter().any(|one| one.code == *code && one.outcome == CheckOutcome::Passed);
        let wrong: Vec<&Finding> = findings
            .iter()
            .filter(|one| one.severity > Severity::Info && !self.is_true(&profile, one, &findings))
            .collect();
        let marks = Marks {
            named: self.faults.iter().copied().filter(has).collect(),
            passed: self.faults.iter().copied().filter(is_passed).collect(),
            false_alarms: wrong.iter().map(|finding| finding.code).collect(),
            seconds,
            tokens: run
                .steps
                .iter()
                .flat_map(|step| [step.summary.input_tokens, step.summary.output_tokens])
                .flatten()
                .sum(),
            case: self,
        };
        let mut notes: Vec<String> =
            wrong.iter().map(|one| format!("false {}: {}", one.code, one.message)).collect();
        for fault in marks.case.faults.iter().filter(|fault| !marks.named.contains(fault)) {
            let check = checks.iter().find(|check| check.code == *fault);
            notes.push(format!("missed {fault}: {:?}", check.map(|check| (check.outcome, &check.detail))));
        }
        if !notes.is_empty() {
            println!("{:?}, {seconds:.0} s\n  {}\n  {profile:.3?}", marks.case, notes.join("\n  "));
        }
        marks
    }

    fn is_true(&self, profile: &Profile, finding: &Finding, all: &[Finding]) -> bool {
        let is_polluted = profile.defects.iter().any(|one| matches!(one, Injected::UnifiedCache { .. }));
        match finding.code {
            code if self.faults.contains(&code) => true,
            // Few slots are a cap, whatever else is wrong.
            "queueing" => is_polluted,
            // It claims no cause, and is right where a fault went unnamed or a neighbour slowed the server.
            "unexplained" => {
                profile.neighbour > 1.0
                    || self.faults.iter().any(|fault| all.iter().all(|one| one.code != *fault))
            }
            _ => false,
        }
    }
}
