//! What every measuring command is given: a scenario, flags, or both.

use super::flags::Flags;
use super::scenario::Scenario;
use super::settings::Settings;
use crate::data::exit::Result;

#[derive(clap::Args)]
pub struct MeasurementFlags {
    /// A scenario file, or a built-in one that `llmbench run` lists; flags override it
    #[arg(long, value_name = "NAME")]
    pub scenario: Option<String>,
    #[command(flatten)]
    pub flags: Flags,
}

impl MeasurementFlags {
    /// `named` is a scenario that was given without its flag.
    pub fn load(self, named: Option<String>) -> Result<Measurement> {
        let scenario = self.scenario.or(named).as_deref().map(Scenario::load).transpose()?;
        Ok(Measurement { scenario, flags: self.flags })
    }
}

#[derive(Clone)]
pub struct Measurement {
    pub scenario: Option<Scenario>,
    pub flags: Flags,
}

impl Measurement {
    pub fn scenario_name(&self) -> Option<String> {
        self.scenario.as_ref().map(|scenario| scenario.name.clone())
    }

    /// The settings of each step. There is at least one.
    pub fn steps(&self) -> Result<Vec<Settings>> {
        self.steps_for(true)
    }

    /// Unless the target `may_be_bundled`, no scenario's `[bundled]` table counts.
    pub fn steps_for(&self, may_be_bundled: bool) -> Result<Vec<Settings>> {
        match &self.scenario {
            Some(scenario) => scenario.settings(&self.flags, may_be_bundled),
            None => Ok(vec![self.flags.settings_for(may_be_bundled)?]),
        }
    }

    /// The same with one flag replaced.
    pub fn with(&self, name: &str, value: &str) -> Result<Self> {
        let mut changed = self.clone();
        changed.flags.set(name, value).map(|()| changed)
    }
}
