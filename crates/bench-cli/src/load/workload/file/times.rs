//! A trace's times, and the unit that they count in.

use std::ops::Range;

use super::dates::date;
use super::fields::{Field, Fields};
use super::names;
use super::options::{Order, ReadOptions, TimeUnit};
use crate::data::text;
use crate::data::units::{MILLISECOND, Micros, SECOND, to_seconds};

/// Unix times from 2001 to 2039, in seconds. No trace that counts from its own start begins there.
const EPOCH: Range<f64> = 1e9..2.2e9;
/// The same years as a spreadsheet counts them, in days.
const SPREADSHEET_DATES: Range<f64> = 36_892.0..51_136.0;
const DAY: Micros = 24 * 3600 * SECOND;

// What an assumed unit must not lead to, since it is then almost surely off by a thousand.
/// No trace is shorter,
const SHORTEST: Micros = 20 * MILLISECOND;
/// nor under a second with its requests closer than this on average,
const CLOSEST: Micros = 5 * MILLISECOND;
/// nor longer than this.
const LONGEST: Micros = 31 * DAY;
/// Whatever the unit, a longer span comes from times with different origins.
const LONGEST_OF_ANY: Micros = 3650 * DAY;

/// Layouts whose times have a known unit, by the fields that mark them.
const CLOCKS: [(&str, &str, TimeUnit); 5] = [
    ("Bailian", "parent_chat_id", TimeUnit::SECONDS),
    ("Vidur", "num_prefill_tokens", TimeUnit::SECONDS),
    ("BurstGPT", "request_tokens", TimeUnit::SECONDS),
    ("Azure", "context_tokens", TimeUnit::SECONDS),
    ("TraceLab", "round_idx arrival_time", TimeUnit::MILLISECONDS),
];
const ASSUMED: &str = "assumed; --time-unit s or ms says otherwise";

#[derive(Default)]
pub struct TimeReader {
    pub is_trace: bool,
    pub is_table: bool,
    given: Option<(TimeUnit, String)>,
    /// With the reason for it. Settled by the first number, for the whole file. Absent where times are dates.
    unit: Option<(TimeUnit, String)>,
    /// Nothing states the unit, and the first number could be a spreadsheet's date.
    may_be_days: bool,
    pub first: Option<Field>,
}

impl TimeReader {
    pub fn new(options: &ReadOptions) -> Self {
        let of_format = (options.format)
            .and_then(|format| Some((format.time_unit?, format!("--dataset-format {}", format.name))));
        let given = options.time_unit.map(|unit| (unit, "--time-unit".into())).or(of_format);
        Self { is_trace: options.order == Order::ByTime, given, ..Self::default() }
    }

    /// In microseconds from any origin. Only a trace's times are read.
    pub fn take(&mut self, fields: &mut Fields) -> Result<Option<i64>, String> {
        let Some(time) = fields.get(names::TIME).filter(|_| self.is_trace) else { return Ok(None) };
        let first = self.first.get_or_insert_with(|| time.clone());
        if time.meaning.unit != first.meaning.unit {
            return Err(format!(
                "its time is `{}`, and that of earlier rows `{}`; use one",
                time.name, first.name
            ));
        }
        let at = match (time.number(), &self.unit) {
            (None, _) => date(time)?,
            (Some(number), Some((unit, _))) => unit.to_micros(number),
            (Some(number), None) => {
                let stated = (self.given.clone())
                    .or(time.meaning.unit.map(|unit| (unit, "by its name".into())))
                    .or(unit_of_epoch(number).map(|unit| (unit, "Unix time".into())));
                self.may_be_days = stated.is_none() && SPREADSHEET_DATES.contains(&number);
                self.unit.insert(stated.unwrap_or_else(|| self.unit_of_layout(fields))).0.to_micros(number)
            }
        };
        Ok(fields.take(names::TIME).map(|_| at))
    }

    fn unit_of_layout(&self, fields: &Fields) -> (TimeUnit, String) {
        let known = CLOCKS.iter().find(|(_, marks, _)| marks.split(' ').all(|name| fields.has_named(name)));
        known.map_or((self.usual_unit(fields), ASSUMED.into()), |(name, _, unit)| {
            (*unit, format!("{name}'s layout"))
        })
    }

    /// Milliseconds as in Mooncake's JSON, and seconds as in BurstGPT's tables.
    fn usual_unit(&self, fields: &Fields) -> TimeUnit {
        let is_seconds = fields.has_named("request_tokens context_tokens")
            || (self.is_table && !fields.has_named("timestamp_ms input_length"));
        if is_seconds { TimeUnit::SECONDS } else { TimeUnit::MILLISECONDS }
    }

    /// A dataset's times are not replayed, but they are part of its fingerprint. That must stay as saved runs have
    /// it, so neither these names nor their unit may change.
    pub fn for_fingerprint(&self, fields: &Fields) -> Option<i64> {
        let named = |name| fields.0.iter().find(|field| field.is(name));
        let time = ["timestamp", "timestamp_ms", "timestamps", "arrival_time"].into_iter().find_map(named)?;
        time.number().map(|number| self.usual_unit(fields).to_micros(number)).or_else(|| date(time).ok())
    }

    /// Says how long the trace is and how its times were read, or why that reading cannot be right.
    pub fn describe(&self, span: Micros, requests: u64) -> Result<String, String> {
        let name = text::excerpt(self.first.as_ref().map_or("", |first| &first.name), 60);
        let spans = format!("spans {}", in_words(span));
        let (unit, why) = self.unit.clone().unzip();
        let reading = format!("`{name}` read as {}", unit.map_or("dates", TimeUnit::name));
        let is_too_short = span < SHORTEST || (span < SECOND && span < CLOSEST * requests.saturating_sub(1));
        let span_as_days = unit.map_or(0.0, |unit| span as f64 / unit.micros * DAY as f64);
        let advice = if self.may_be_days && span > 0 && span_as_days <= LONGEST as f64 {
            "a spreadsheet saves dates as such numbers; give their unit with --time-unit days, s or ms"
        } else if why.as_deref() == Some(ASSUMED) && span > 0 && (is_too_short || span > LONGEST) {
            "give its unit with --time-unit s or --time-unit ms"
        } else if span > LONGEST_OF_ANY {
            "check --time-unit, and that all times count from one origin"
        } else {
            return Ok(format!(
                "{spans}, with {reading}{}",
                why.map(|why| format!(" ({why})")).unwrap_or_default()
            ));
        };
        Err(format!("with {reading}, the whole trace {spans}, which is hard to believe; {advice}"))
    }
}

/// The unit in which `number` is a Unix time of our years.
pub fn unit_of_epoch(number: f64) -> Option<TimeUnit> {
    let mut units = TimeUnit::ALL.into_iter().filter(|unit| *unit != TimeUnit::DAYS);
    units.find(|unit| EPOCH.contains(&(number * unit.micros / 1e6)))
}

fn in_words(span: Micros) -> String {
    let rounded = |value: f64| (value * 100.0).round() / 100.0;
    match span {
        _ if span < SECOND => format!("{} ms", span as f64 / MILLISECOND as f64),
        _ if span < 120 * SECOND => format!("{} s", rounded(to_seconds(span))),
        _ if span < 2 * DAY => text::roughly(to_seconds(span)),
        _ => format!("{:.0} days", span as f64 / DAY as f64),
    }
}
