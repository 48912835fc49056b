//! `implausible-counts`: the server's token counts contradict the limit, the chunks or each other.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Severity};
use crate::analysis::findings::scope::{numbers, title};
use crate::analysis::run::Run;
use crate::analysis::stats::Step;

pub fn judge(run: &Run) -> Vec<Details> {
    let steps: Vec<&Step> = run.steps.iter().filter(|step| step.summary.implausible_counts > 0).collect();
    let Some(first) = steps.first() else { return Vec::new() };
    let (summary, example) =
        (&first.summary, first.summary.implausible_example.as_deref().unwrap_or_default());
    vec![Details {
        severity: Severity::Error,
        message: format!(
            "At {}, the server's counts for {} of {} answers cannot be right, such as {example}. TPOT and tokens a \
             second rest on those counts, so no gate passes.",
            title(first),
            summary.implausible_counts,
            summary.requests.ok
        ),
        evidence: json!({"requests": summary.implausible_counts, "example": example}),
        advice:
            "Check how the server, or a gateway in front of it, fills in `usage`. To gate all the same, pass \
                 --allow implausible-counts."
                .into(),
        steps: numbers(&steps),
    }]
}
