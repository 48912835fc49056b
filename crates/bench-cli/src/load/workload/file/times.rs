//! A trace's times, and the unit that they count in.

use super::fields::{self, Field, Fields};
use super::options::{Order, ReadOptions, TimeUnit};
use crate::data::text;
use crate::data::units::{MILLISECOND, Micros, SECOND, to_seconds};

/// Unix times from 2001 to 2039, in seconds. No trace that counts from its own start begins there.
const EPOCH: std::ops::Range<f64> = 1e9..2.2e9;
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

/// Why a unit was chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Basis {
    Flag,
    Format(&'static str),
    Name,
    Epoch,
    Layout(&'static str),
    Assumed,
}

pub struct TimeReader {
    pub is_trace: bool,
    pub is_table: bool,
    given: Option<(TimeUnit, Basis)>,
    /// Settled by the first number, for the whole file. Absent where times are dates.
    unit: Option<(TimeUnit, Basis)>,
    /// The name of the first time, and the unit in that name.
    first_field: Option<(String, Option<TimeUnit>)>,
}

impl TimeReader {
    pub fn new(options: &ReadOptions) -> Self {
        let of_format =
            options.format.and_then(|format| Some((format.time_unit?, Basis::Format(format.name))));
        let given = options.time_unit.map(|unit| (unit, Basis::Flag)).or(of_format);
        Self {
            is_trace: options.order == Order::ByTime,
            is_table: false,
            given,
            unit: None,
            first_field: None,
        }
    }

    /// In microseconds from any origin.
    pub fn take(&mut self, fields: &mut Fields) -> Result<Option<i64>, String> {
        let Some((time, named)) = fields.take_with_unit(fields::TIME) else { return Ok(None) };
        let (first_name, first_named) = self.first_field.get_or_insert_with(|| (time.name.clone(), named));
        if named != *first_named {
            return Err(format!(
                "its time is `{}`, and that of earlier rows `{first_name}`; use one",
                time.name
            ));
        }
        let Some(number) = time.number() else { return date(&time).map(Some) };
        let (unit, basis) = self.unit.or(self.given).unwrap_or_else(|| self.infer(number, named, fields));
        self.unit = Some((unit, basis));
        Ok(Some(micros(number, unit)))
    }

    fn infer(&self, number: f64, named: Option<TimeUnit>, fields: &Fields) -> (TimeUnit, Basis) {
        let units =
            [TimeUnit::Seconds, TimeUnit::Milliseconds, TimeUnit::Microseconds, TimeUnit::Nanoseconds];
        let epoch = units.into_iter().find(|unit| EPOCH.contains(&(number * unit.micros() / 1e6)));
        let layouts: [(fields::Names, &str); 4] = [
            (&["parentchatid"], "Bailian"),
            (&["numprefilltokens"], "Vidur"),
            (&["requesttokens"], "BurstGPT"),
            (&["contexttokens"], "Azure"),
        ];
        let layout = layouts.into_iter().find(|(names, _)| fields.has(names));
        (named.map(|unit| (unit, Basis::Name)))
            .or(epoch.map(|unit| (unit, Basis::Epoch)))
            .or(layout.map(|(_, name)| (TimeUnit::Seconds, Basis::Layout(name))))
            .unwrap_or((self.usual_unit(fields), Basis::Assumed))
    }

    /// Milliseconds as in Mooncake's JSON, and seconds as in BurstGPT's tables.
    fn usual_unit(&self, fields: &Fields) -> TimeUnit {
        let is_seconds = fields.has(&["requesttokens", "contexttokens"])
            || (self.is_table && !fields.has(&["timestampms", "inputlength"]));
        if is_seconds { TimeUnit::Seconds } else { TimeUnit::Milliseconds }
    }

    /// A dataset's times are not replayed, but they are part of its fingerprint. That must stay as saved runs have
    /// it, so neither these names nor their unit may change. Gives the field's name too.
    pub fn take_for_fingerprint(&self, fields: &mut Fields) -> Result<Option<(String, i64)>, String> {
        let unit = self.usual_unit(fields);
        let Some(time) = fields.take(&["timestamp", "timestampms", "timestamps", "arrivaltime"]) else {
            return Ok(None);
        };
        let at = time.number().map_or_else(|| date(&time), |number| Ok(micros(number, unit)))?;
        Ok(Some((time.name, at)))
    }

    /// Says how long the trace is and how its times were read, or why that reading cannot be right.
    pub fn describe(&self, span: Micros, requests: u64) -> Result<String, String> {
        let name = text::excerpt(self.first_field.as_ref().map_or("", |(name, _)| name), 60);
        let spans = format!("spans {}", in_words(span));
        let basis = self.unit.map(|(_, basis)| basis);
        let reading = format!("`{name}` read as {}", self.unit.map_or("dates", |(unit, _)| unit.name()));
        let is_too_short = span < SHORTEST || (span < SECOND && span < CLOSEST * requests.saturating_sub(1));
        if basis == Some(Basis::Assumed) && span > 0 && (is_too_short || span > LONGEST) {
            return Err(format!(
                "with {reading}, the whole trace {spans}, which is hard to believe; give its unit with \
                 --time-unit s or --time-unit ms"
            ));
        }
        if span > LONGEST_OF_ANY {
            return Err(format!(
                "with {reading}, the trace {spans}; check --time-unit, and that all times count from one origin"
            ));
        }
        let why = match basis {
            None => String::new(),
            Some(Basis::Flag) => " (--time-unit)".into(),
            Some(Basis::Format(format)) => format!(" (--dataset-format {format})"),
            Some(Basis::Name) => " (by its name)".into(),
            Some(Basis::Epoch) => " (Unix time)".into(),
            Some(Basis::Layout(layout)) => format!(" ({layout}'s layout)"),
            Some(Basis::Assumed) => " (assumed; --time-unit s or ms says otherwise)".into(),
        };
        Ok(format!("{spans}, with {reading}{why}"))
    }
}

fn micros(number: f64, unit: TimeUnit) -> i64 {
    (number * unit.micros()).round() as i64
}

/// A date without a zone is taken as UTC.
pub fn date(field: &Field) -> Result<i64, String> {
    let parse = |text: &str| {
        let text = text.trim().trim_end_matches(" UTC");
        let civil = || jiff::tz::TimeZone::UTC.to_timestamp(text.parse().ok()?).ok();
        text.parse::<jiff::Timestamp>().ok().or_else(civil)
    };
    let date = field.value.as_str().and_then(parse);
    date.map(jiff::Timestamp::as_microsecond).ok_or_else(|| {
        field.is_not("a time: write a number such as 12.5, or a date as 2024-03-31 18:15:46.68")
    })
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
