//! Dates and lengths of time, in the spellings that leave no doubt.

use itertools::Itertools;
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::Offset;
use jiff::{SpanRelativeTo, Timestamp};

use super::fields::Field;
use super::options::TimeUnit;
use crate::data::units::{Micros, Span};

/// Their spaces stand for the separator that the date has.
const DAYS: [&str; 7] = ["%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"];
/// The longest first, since a zone may follow.
const CLOCKS: [&str; 5] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M", ""];
const WEEKDAYS: [&str; 3] = ["%A", "%a", ""];

/// In microseconds: a date since 1970, or a length of time such as `0 days 00:00:01.5`. Without a zone it is UTC.
pub fn date(field: &Field) -> Result<i64, String> {
    let text = field.value.as_str().unwrap_or_default().trim();
    let civil = || Offset::UTC.to_timestamp(text.parse().ok()?).ok();
    if let Some(at) =
        text.parse().ok().or_else(civil).map(Timestamp::as_microsecond).or_else(|| elapsed(text))
    {
        return Ok(at);
    }
    let text = text.replace(", ", " ").replace(" at ", " ").replace(',', ".");
    let text = prefix(&WEEKDAYS, &text).map_or(&*text, |(_, rest)| rest.trim_start());
    let separator = text.matches(['/', '-', '.', ' ']).next().unwrap_or_default();
    match DAYS.iter().filter_map(|day| spelled(&day.replace(' ', separator), text)).unique().collect_vec()[..]
    {
        [at] => Ok(at.as_microsecond()),
        [] => Err(field.is_not("a time: write a number such as 12.5, or a date as 2024-03-31 18:15:46.68")),
        _ => {
            Err(field.is_not("a date that says which is the day and which the month; write it as 2024-03-31"))
        }
    }
}

/// What the first format that fits makes of the start of `text`, and the rest of it.
fn prefix<'a>(formats: &[&str], text: &'a str) -> Option<(BrokenDownTime, &'a str)> {
    let (parsed, length) =
        formats.iter().find_map(|format| BrokenDownTime::parse_prefix(format, text).ok())?;
    Some((parsed, text.get(length..)?))
}

fn spelled(day: &str, text: &str) -> Option<Timestamp> {
    let (day, rest) = prefix(&[day], text)?;
    // A year of two digits could be the day.
    let day = day.to_date().ok().filter(|day| day.year() >= 1970)?;
    let (clock, zone) = prefix(&CLOCKS, rest.trim_start_matches([' ', 'T', ':', '_']))?;
    let offset = match zone.replace("UTC", "").replace("GMT", "").trim() {
        "" | "Z" => Offset::UTC,
        zone => prefix(&["%:z", "%z"], zone).filter(|(_, rest)| rest.is_empty())?.0.offset()?,
    };
    offset.to_timestamp(day.to_datetime(clock.to_time().ok()?)).ok()
}

/// It has a unit. A bare `23:59:58` is a time of day, which does not say when the next day begins.
fn elapsed(text: &str) -> Option<i64> {
    let span: jiff::Span = text.parse().ok().filter(|_| text.contains(char::is_alphabetic))?;
    span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.as_micros().try_into().ok()
}

/// A length of time, which counts in `usual` units unless it or its name has one.
pub fn duration(field: &Field, usual: TimeUnit) -> Result<Micros, String> {
    let unit = field.meaning.unit.unwrap_or(usual);
    let micros = field.value.as_f64().or(field.number()).map(|number| unit.to_micros(number));
    let micros = micros.or_else(|| elapsed(field.value.as_str()?.trim()));
    // Clocks that disagree leave pauses just below zero.
    let micros = micros.ok_or_else(|| field.is_not(&format!("a number of {}", unit.name())))?.max(0);
    Ok(micros.cast_unsigned().min(Span::LONGEST))
}
