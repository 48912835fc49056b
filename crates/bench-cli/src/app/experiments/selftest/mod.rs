//! Measures llmbench's own error against a server that records its true timings, at rising numbers of streams.

mod arrival;
pub mod metronome;

use crate::analysis::stats::StepSummary;
use crate::app::session::Session;
use crate::data::exit::{Failure, Result};
use crate::data::plan::{Load, Pattern, StepPlan};
use crate::data::text::figure;
use crate::data::units::{Micros, SECOND};
use crate::load::transport::{self, Transport};
use crate::report::Grid;
use metronome::Truth;

pub const TTFT_MS: u64 = 50;
pub const GAP_MS: u64 = 10;
const STREAMS: [u32; 14] = [1, 16, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192, 16_384];
const REQUESTS_PER_STREAM: u64 = 4;
/// No level begins after this, which keeps the whole under a minute.
const BUDGET: Micros = 45 * SECOND;

#[derive(serde::Serialize)]
pub struct Level {
    streams: u32,
    tokens_per_s: f64,
    ttft_error_ms: f64,
    tpot_error_ms: f64,
    /// Why the figures at this load are unreliable.
    problem: Option<&'static str>,
}

impl Level {
    fn new(step: &StepSummary, truth: &Truth) -> Self {
        let error = |measured: Option<crate::analysis::stats::Distribution>, truth: f64| {
            measured.map_or(f64::NAN, |measured| measured.mean - truth)
        };
        let (ttft_error_ms, tpot_error_ms) = (
            error(step.latencies.ttft_ms, truth.ttft_ms_mean),
            error(step.latencies.tpot_ms, truth.tpot_ms_mean),
        );
        let is_small = |error: f64, truth: f64| error.abs() <= (0.05 * truth).max(2.0);
        let problems = [
            (step.requests.ok < step.requests.sent, "requests failed"),
            (
                !is_small(ttft_error_ms, truth.ttft_ms_mean) || !is_small(tpot_error_ms, truth.tpot_ms_mean),
                "error too large",
            ),
            (step.client.is_limited(), "client-limited"),
            (truth.tpot_ms_mean > GAP_MS as f64 * 1.05, "the test server fell behind"),
        ];
        Self {
            streams: step.concurrency.unwrap_or(0),
            tokens_per_s: step
                .steady
                .as_ref()
                .and_then(|steady| steady.output_tokens_per_s)
                .or(step.output_tokens_per_s)
                .unwrap_or(0.0),
            ttft_error_ms,
            tpot_error_ms,
            problem: problems.into_iter().find(|(holds, _)| *holds).map(|(_, problem)| problem),
        }
    }
}

async fn truth(server: &dyn Transport) -> Result<Truth> {
    let failure =
        |cause: String| Failure::cannot_measure(format!("the test server does not answer: {cause}"));
    let body = transport::get(server, "/truth").await.map_err(|fault| failure(fault.to_string()))?;
    serde_json::from_slice(&body).map_err(|error| failure(error.to_string()))
}

/// Raises the load until two levels in a row are unreliable, since a brief stall of the machine can spoil any one.
pub async fn measure_levels(
    session: &mut Session,
    server: &dyn Transport,
    template: &StepPlan,
    most_streams: u32,
    levels: &mut Vec<Level>,
) -> Result<()> {
    let began = session.clock.now();
    truth(server).await?;
    for streams in STREAMS.into_iter().filter(|streams| *streams <= most_streams) {
        let load = Load {
            pattern: Pattern::closed(streams),
            requests: Some(u64::from(streams) * REQUESTS_PER_STREAM),
            ..template.load.clone()
        };
        let step = &session.measure(StepPlan { load, ..template.clone() }).await?.summary;
        levels.push(Level::new(step, &truth(server).await?));
        if matches!(&levels[..], [.., a, b] if a.problem.is_some() && b.problem.is_some())
            || session.clock.now() - began > BUDGET
        {
            break;
        }
    }
    Ok(())
}

pub fn highest_trusted(levels: &[Level]) -> Option<&Level> {
    levels.iter().rfind(|level| level.problem.is_none())
}

pub fn render(levels: &[Level]) -> String {
    let mut grid = Grid::new(&["verdict"], &["streams", "tok/s", "TTFT error ms", "TPOT error ms"]);
    for level in levels {
        let errors = [level.ttft_error_ms, level.tpot_error_ms].map(|error| format!("{error:+.3}"));
        grid.row(
            [
                level.problem.unwrap_or("trustworthy").to_owned(),
                level.streams.to_string(),
                figure(level.tokens_per_s),
            ]
            .into_iter()
            .chain(errors),
        );
    }
    let conclusion = match highest_trusted(levels) {
        Some(level) => format!(
            "Highest trustworthy load here: {} streams, {:.0} tokens a second,\nwith an error of {:.2} ms in mean TTFT. \
             The test server shared this machine's\ncores, so against a remote server llmbench carries more.",
            level.streams, level.tokens_per_s, level.ttft_error_ms
        ),
        None => "No load was trustworthy: this machine is too busy to measure from.".into(),
    };
    format!(
        "Against a test server with a TTFT of {TTFT_MS} ms and a token every {GAP_MS} ms:\n\n{}\n{conclusion}\n",
        grid.render()
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::run::Run;
    use crate::data::record::Record;

    #[test]
    fn a_level_is_judged_against_the_truth() {
        let run = Run::of(vec![(Default::default(), vec![Record::streamed_at(0, [53, 63])])]);
        let problem = |ttft_ms_mean, tpot_ms_mean| {
            Level::new(&run.steps[0].summary, &Truth { ttft_ms_mean, tpot_ms_mean, ..Truth::default() })
                .problem
        };
        assert_eq!(problem(52.0, 10.0), None);
        assert_eq!(problem(50.0, 10.0), Some("error too large"));
        assert_eq!(problem(52.0, 11.0), Some("the test server fell behind"));
    }
}
