//! The flags that say how much worse a candidate may be.

use crate::data::gate::{GatePlan, Limit};
use crate::data::units;

#[derive(clap::Args, Clone)]
pub struct GateFlags {
    /// How much worse than a baseline is too much: 5%, or for one figure ttft.p99=20%, errors=0.5%, tpot=off [default: 5%,errors=1%]
    #[arg(long, value_name = "LIMIT", value_delimiter = ',')]
    pub max_regression: Vec<Limit>,
    /// The standard deviation between whole runs of one server [default: 1% to pass and 3% to fail, pooled with what the baselines show]
    #[arg(long, value_name = "SHARE", value_parser = units::share)]
    pub noise: Option<f64>,
    /// Broken work that need not keep a verdict from passing, such as short-output; or a setting in which runs may differ, such as model
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub allow: Vec<String>,
}

impl GateFlags {
    pub fn over(&self, saved: GatePlan) -> GatePlan {
        let max_regression = [&saved.max_regression[..], &self.max_regression].concat();
        let allow = [&saved.allow[..], &self.allow].concat();
        GatePlan { max_regression, noise: self.noise.or(saved.noise), allow, ..saved }
    }
}
