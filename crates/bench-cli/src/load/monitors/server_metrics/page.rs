//! One Prometheus page, as what each of its engines says. No I/O.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::data::api::Api;
use crate::load::protocol::{Quantity, Series};

/// The processes of one engine, which each state the whole engine's value.
pub const RANK_LABELS: [&str; 6] = ["tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank", "cp_rank", "pid"];
/// These divide one engine's value into parts.
const PART_LABELS: [&str; 9] = [
    "is_streaming",
    "cache_source",
    "priority",
    "finished_reason",
    "token_position",
    "request_type",
    "kv_cache_block_type",
    "inflight_batcher_specific_metric",
    "version",
];

type Labels = Vec<(String, String)>;
pub type Values = BTreeMap<Quantity, f64>;

/// Known by the labels that are neither ranks nor parts: its worker, its data-parallel rank and its model.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Engine {
    labels: Labels,
    model: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Page(pub BTreeMap<Engine, Values>);

fn labels(series: &Series, is_kept: impl Fn(&str) -> bool) -> Labels {
    let kept = series.labels().filter(|(name, _)| is_kept(name));
    kept.map(|(name, value)| (name.to_owned(), value.to_owned())).sorted().collect()
}

impl Engine {
    fn of(series: &Series) -> Self {
        // Triton's `model` is one stage of a pipeline, and a request passes through several.
        let model = series.label("model_name").or(series.name_after("dynamo").and(series.label("model")));
        Self {
            labels: labels(series, |name| !RANK_LABELS.contains(&name) && !PART_LABELS.contains(&name)),
            model: model.map(str::to_owned),
        }
    }

    /// `prefill` or `decode`, where a server is split into those.
    pub fn has_role(&self, role: &str) -> bool {
        self.labels.iter().any(|(name, value)| name == "engine_type" && value == role)
    }
}

impl Page {
    pub fn of(text: &str) -> Self {
        let mut parts = BTreeMap::<(Engine, Quantity, String, Labels), f64>::new();
        // Most of a page is histograms.
        for series in text.lines().filter(|line| !line.contains("_bucket{")).filter_map(Series::parse) {
            if let Some(quantity) = Api::all().find_map(|api| api.protocol().quantity(&series)) {
                let part = labels(&series, |name| PART_LABELS.contains(&name));
                let known = parts.entry((Engine::of(&series), quantity, series.name.to_string(), part));
                known.and_modify(|known| *known = known.max(series.value)).or_insert(series.value);
            }
        }
        let mut page = Self::default();
        for ((engine, quantity, ..), value) in parts {
            let known = page.0.entry(engine).or_default().entry(quantity).or_default();
            *known = if quantity.adds_up() { *known + value } else { known.max(value) };
        }
        page
    }

    /// Without other models' engines. A gateway may rename a model, so all stay unless each of these is found.
    pub fn of_models(mut self, models: &[String]) -> Self {
        let is_found = |model: &String| self.0.keys().any(|engine| engine.model.as_ref() == Some(model));
        if !models.is_empty() && models.iter().all(is_found) {
            self.0.retain(|engine, _| engine.model.as_ref().is_none_or(|own| models.contains(own)));
        }
        self
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Over its engines; `None` if none publishes it.
    pub fn sum(&self, quantity: Quantity) -> Option<f64> {
        self.0.values().filter_map(|values| values.get(&quantity).copied()).sum1()
    }
}
