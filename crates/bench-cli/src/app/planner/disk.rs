//! How much disk a plan's run folder will take.

use super::estimate::{ASSUMED, expected_requests, step_seconds};
use crate::data::plan::{Mode, StepPlan, TokenSource};
use crate::data::record::Record;
use crate::data::units::{Micros, SECOND};

/// Four samples of llmbench's own lateness a second, and two of the server's metrics, of about 140 bytes each.
const TIMELINE_BYTES_PER_S: f64 = 840.0;
/// `report.html` with its fonts and styles, and the head of `run.json`.
const FIXED_BYTES: f64 = 60e3;
/// A step's figures in `run.json`, and its tables and charts in the report.
const BYTES_PER_STEP: f64 = 30e3;
/// What one request adds to the report's charts, and how many of a run's they draw.
const BYTES_PER_DRAWN_REQUEST: f64 = 550.0;
const MOST_DRAWN_REQUESTS: f64 = 1200.0;
/// A record is written out with this many chunks, to learn what one more costs.
const SAMPLE_CHUNKS: u32 = 64;

pub fn disk_in_words(steps: &[StepPlan]) -> String {
    let needed = format!("The run folder needs about {}", size_in_words(folder_bytes(steps)));
    let depends_on_speed = |step: &StepPlan| {
        step.load.duration.is_some()
            && step.load.pattern.concurrency().or(step.load.max_concurrency).is_some()
    };
    if steps.iter().any(depends_on_speed) {
        let speed = 1.0 / (ASSUMED.step_ms(1.0, 0.0) / 1e3);
        format!(
            "{needed} if each user gets {speed:.0} tokens a second. A step that ends by time needs twice as much \
             from a server twice as fast."
        )
    } else {
        format!("{needed}.")
    }
}

/// Assumes a chunk for every token, which is the most that a server sends.
pub fn folder_bytes(steps: &[StepPlan]) -> f64 {
    let (mut bytes, mut elapsed_s, mut all_requests) = (FIXED_BYTES, 0.0, 0.0_f64);
    for step in steps {
        let seconds = step_seconds(step, None);
        let requests = expected_requests(step) + (step.load.warmup + step.load.lead_in_requests()) as f64;
        // Times are counted from the start of the run, so later ones have more digits.
        let midway = ((elapsed_s + seconds / 2.0) * SECOND as f64) as Micros;
        bytes += BYTES_PER_STEP + seconds * TIMELINE_BYTES_PER_S + requests * record_bytes(step, midway);
        elapsed_s += seconds;
        all_requests += requests;
    }
    bytes + all_requests.min(MOST_DRAWN_REQUESTS) * BYTES_PER_DRAWN_REQUEST
}

/// A line of `requests.jsonl`, for a request of the step's mean lengths that runs at `at`.
fn record_bytes(step: &StepPlan, at: Micros) -> f64 {
    let (input, output) = step.workload.mean_lengths();
    let line = |chunks: u32| {
        let record = Record {
            planned_us: at,
            start_us: at,
            first_byte_us: Some(at),
            answer_us: Some(at),
            end_us: at,
            finish_reason: Some("length".into()),
            asked_input_tokens: Some(input as u32),
            asked_output_tokens: output as u32,
            input_tokens: Some(input as u32),
            input_source: Some(TokenSource::Server),
            output_tokens: Some(output as u32),
            output_source: Some(TokenSource::Server),
            chunks_us: vec![at; chunks as usize],
            ..Record::default()
        };
        serde_json::to_vec(&record).map_or(0, |json| json.len() + 1) as f64
    };
    let later_chunks = if step.mode == Mode::Stream { (output - 1.0).max(0.0) } else { 0.0 };
    line(1) + later_chunks * (line(1 + SAMPLE_CHUNKS) - line(1)) / f64::from(SAMPLE_CHUNKS)
}

fn size_in_words(bytes: f64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB")];
    let (unit, name) = units.into_iter().find(|(unit, _)| bytes >= *unit).unwrap_or((1e3, "kB"));
    let decimals = usize::from(bytes < 10.0 * unit);
    format!("{:.decimals$} {name}", bytes / unit)
}
