//! A row a request, as CSV or Parquet. Records are read as they are written, so memory does not grow with the run.

use std::io::{self, Write};

use super::parquet::Table;
use super::rows::{COLUMNS, Column, Row};
use crate::data::event::{Entry, Event};
use crate::data::exit::Result;
use crate::data::header::Header;
use crate::report::csv::{cell, text_cell};

fn each_row(
    header: &Header,
    events: impl Iterator<Item = Result<Entry>>,
    mut take: impl FnMut(&Row) -> io::Result<()>,
) -> io::Result<()> {
    for entry in events {
        if let Event::Request(record) = entry.map_err(io::Error::other)?.event
            && let Some(row) = Row::of(header, &record)
        {
            take(&row)?;
        }
    }
    Ok(())
}

pub fn csv(
    out: &mut dyn Write,
    header: &Header,
    events: impl Iterator<Item = Result<Entry>>,
) -> io::Result<()> {
    // The writer's own error would hide that the reader has left, as `head` does.
    let plain = |error: csv::Error| match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        other => io::Error::other(format!("{other:?}")),
    };
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(COLUMNS.map(|(name, _)| name)).map_err(plain)?;
    each_row(header, events, |row| {
        let cells = COLUMNS.iter().map(|(_, column)| match column {
            Column::Text(of) => text_cell(of(row).as_deref()),
            Column::Count(of) => cell(of(row)),
            Column::Number(of) => cell(of(row)),
            Column::Time(of) => {
                let time = of(row).and_then(|micros| jiff::Timestamp::from_microsecond(micros).ok());
                cell(time.map(|time| format!("{time:.6}")))
            }
        });
        writer.write_record(cells).map_err(plain)
    })?;
    writer.flush()
}

pub fn parquet(
    out: &mut dyn Write,
    header: &Header,
    events: impl Iterator<Item = Result<Entry>>,
) -> io::Result<()> {
    let mut table = Table::new(out).map_err(io::Error::other)?;
    each_row(header, events, |row| table.add(row))?;
    table.finish()
}

#[cfg(test)]
mod tests {
    use ::parquet::file::reader::{FileReader, SerializedFileReader};

    use super::*;
    use crate::data::plan::{Plan, StepPlan};
    use crate::data::record::{Fault, FaultKind, Outcome, Phase, Record};

    type Events = std::vec::IntoIter<Result<Entry>>;

    fn written(write: fn(&mut dyn Write, &Header, Events) -> io::Result<()>) -> Vec<u8> {
        let step = StepPlan { label: Some("=1+1".into()), ..StepPlan::default() };
        let plan = Plan { steps: vec![step], ..Plan::default() };
        let header = Header { origin_unix_us: 1_800_000_000_000_000, plan, ..Header::default() };
        let error = Some(Fault::new(FaultKind::Http(429), "slow, \"down\""));
        let records = [
            Record { phase: Phase::WarmUp, ..Record::streamed_at(0, [1]) },
            Record::streamed_at(1000, [1050, 1060, 1080]),
            Record { outcome: Outcome::Failed, error, ..Record::streamed_at(2000, []) },
        ];
        let events = records.map(|record| Ok(Entry { step: 0, event: Event::Request(Box::new(record)) }));
        let mut bytes = Vec::new();
        write(&mut bytes, &header, Vec::from(events).into_iter()).unwrap();
        bytes
    }

    #[test]
    fn csv_has_each_measured_request_with_its_figures_and_time() {
        let rows: Vec<std::collections::HashMap<String, String>> =
            csv::Reader::from_reader(&written(csv)[..]).deserialize().map(Result::unwrap).collect();
        let cells = |row: usize, names: &[&str]| {
            names.iter().map(|name| rows[row][*name].clone()).collect::<Vec<_>>()
        };
        assert_eq!(rows.len(), 2);
        assert_eq!(
            cells(0, &["time", "label", "ttft_ms", "tpot_ms", "e2e_ms", "max_itl_ms"]),
            ["2027-01-15T08:00:01.000000Z", "'=1+1", "50", "15", "80", "20"]
        );
        assert_eq!(cells(1, &["ttft_ms", "error", "error_message"]), ["", "http_429", "slow, \"down\""]);
    }

    #[test]
    fn parquet_has_the_same_with_types_and_nulls() {
        let reader = SerializedFileReader::new(bytes::Bytes::from(written(parquet))).unwrap();
        let rows: Vec<String> =
            reader.get_row_iter(None).unwrap().map(|row| row.unwrap().to_string()).collect();
        assert_eq!(rows.len(), 2);
        for part in ["time: 2027-01-15 08:00:01", "label: \"=1+1\"", "ttft_ms: 50.0", "output_tokens: 3"] {
            assert!(rows[0].contains(part), "no {part} in {}", rows[0]);
        }
        assert!(rows[1].contains("ttft_ms: null") && rows[1].contains("error: \"http_429\""), "{}", rows[1]);
    }
}
