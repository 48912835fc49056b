//! A table of `concurrency,input_tokens,output_tokens,ttft_ms,tpot_ms`, as people and spreadsheets save it.

use super::measured::{Measured, Stated};
use crate::data::text::excerpt;

const COLUMNS: [&str; 5] = ["concurrency", "input_tokens", "output_tokens", "ttft_ms", "tpot_ms"];
/// Titles and notes may stand above the header.
const HEADER_LINES: usize = 30;

/// `Input Tokens` and `TTFT (ms)` are the same names.
fn plain(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_lowercase()
}

pub fn read(text: &str) -> Result<Vec<Measured>, String> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{feff}', "");
    let header = text.lines().take(HEADER_LINES).enumerate().find_map(|(skipped, line)| {
        let known = |delimiter: &char| {
            line.split(*delimiter)
                .filter(|name| COLUMNS.iter().any(|column| plain(column) == plain(name)))
                .count()
        };
        [',', ';', '\t', '|']
            .into_iter()
            .find(|delimiter| known(delimiter) >= 2)
            .map(|delimiter| (skipped, delimiter))
    });
    let expected = || format!("a table needs the columns {}", COLUMNS.join(","));
    let (skipped, delimiter) =
        header.ok_or_else(|| format!("it is no run folder and no result of vLLM, and {}", expected()))?;
    let mut rows = text.lines().zip(1..).skip(skipped).map(|(line, number)| (number, cells(line, delimiter)));
    let names: Vec<String> =
        rows.next().map(|(_, names)| names.iter().map(|name| plain(name)).collect()).unwrap_or_default();
    let place = |column: &str| names.iter().position(|name| *name == plain(column));
    for column in COLUMNS {
        match names.iter().filter(|name| **name == plain(column)).count() {
            0 => return Err(format!("it has no column {column}; {}", expected())),
            1 => {}
            _ => return Err(format!("two columns are called {column}; rename or remove one")),
        }
    }
    let (mut loads, mut first_server) = (Vec::new(), None);
    for (line, cells) in rows {
        let is_rule = |cell: &String| cell.chars().all(|mark| "-: ".contains(mark));
        if cells.iter().all(is_rule)
            || cells[0].starts_with(['#', '`'])
            || cells.iter().map(|cell| plain(cell)).eq(names.iter().cloned())
        {
            continue;
        }
        let at_line = |cause: String| format!("line {line}: {cause}");
        if cells.iter().skip(names.len()).any(|cell| !cell.is_empty()) {
            return Err(at_line(format!(
                "it has {} cells and the header has {}; quote a cell that holds the separator",
                cells.len(),
                names.len()
            )));
        }
        let cell =
            |column: &str| place(column).and_then(|place| cells.get(place)).filter(|cell| !cell.is_empty());
        if let Some(server) =
            cell("server").filter(|server| *server != first_server.get_or_insert_with(|| (*server).clone()))
        {
            return Err(at_line(format!(
                "it is of another server, {:?}, and a model is of one; keep one server's rows",
                excerpt(server, 60)
            )));
        }
        let load = stated(&cell, delimiter).and_then(Stated::checked).map_err(at_line)?;
        loads.push(Measured { means: load, records: Vec::new(), model: cell("server").cloned() });
    }
    Ok(loads)
}

/// Never empty.
fn cells(line: &str, delimiter: char) -> Vec<String> {
    let mut reader =
        csv::ReaderBuilder::new().delimiter(delimiter as u8).has_headers(false).from_reader(line.as_bytes());
    let record = reader.records().next().and_then(Result::ok).filter(|record| !record.is_empty());
    let trimmed =
        |cell: &str| cell.trim_matches(|mark: char| mark.is_whitespace() || "\"'".contains(mark)).to_owned();
    record.map_or_else(|| vec![String::new()], |record| record.iter().map(trimmed).collect())
}

fn stated<'a>(cell: &dyn Fn(&str) -> Option<&'a String>, delimiter: char) -> Result<Stated, String> {
    let read = |column: &str| {
        let text = cell(column).ok_or_else(|| format!("{column} is empty"))?;
        number(text, column.ends_with("_ms"), delimiter)
            .map_err(|cause| format!("{column} is {:?}, {cause}", excerpt(text, 30)))
    };
    Ok(Stated {
        users: Some(read(COLUMNS[0])?),
        rate_per_s: None,
        requests: cell("requests").map(|_| read("requests")).transpose()?,
        input_tokens: read(COLUMNS[1])?,
        output_tokens: read(COLUMNS[2])?,
        ttft_ms: read(COLUMNS[3])?,
        tpot_ms: read(COLUMNS[4])?,
    })
}

/// A mark before three digits groups the thousands of a count. In a time, the table's delimiter says what it means.
fn number(text: &str, is_time: bool, delimiter: char) -> Result<f64, &'static str> {
    let text: String = text
        .trim_end_matches("ms")
        .chars()
        .filter(|mark| !mark.is_whitespace() && !"'’_".contains(*mark))
        .collect();
    let groups = |mark: char| {
        let mut parts = text
            .split(['.', ','].into_iter().find(|other| *other != mark).unwrap_or(mark))
            .next()
            .unwrap_or_default()
            .split(mark);
        parts.next().is_some_and(|first| (1..=3).contains(&first.len()) && !first.starts_with('0'))
            && parts.all(|group| group.len() == 3)
    };
    let decimal_mark = match (text.rfind('.'), text.rfind(',')) {
        (Some(point), Some(comma)) => {
            if point > comma {
                '.'
            } else {
                ','
            }
        }
        (None, Some(_)) if !groups(',') || (is_time && delimiter == ';') => ',',
        (None, Some(_)) if is_time && delimiter != ',' => {
            return Err("whose comma may group thousands or begin decimals; use a decimal point");
        }
        (Some(_), None) if groups('.') && !is_time => ',',
        _ => '.',
    };
    let grouping = if decimal_mark == '.' { ',' } else { '.' };
    text.replace(grouping, "").replace(decimal_mark, ".").parse().map_err(|_| "which is not a number")
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "concurrency,input_tokens,output_tokens,ttft_ms,tpot_ms\n4,8192,1024,1234.5,9.25\n";

    #[test]
    fn a_table_reads_the_same_however_it_was_saved() {
        let clean = read(CLEAN).unwrap()[0].means;
        assert_eq!(
            (clean.users, clean.input_tokens, clean.output_tokens, clean.ttft_ms, clean.tpot_ms),
            (Some(4), 8192, 1024, 1234.5, 9.25)
        );
        for saved in [
            "sep=;\r\nConcurrency;Input Tokens;Output Tokens;TTFT (ms);TPOT (ms)\r\n4;8.192;1.024;1.234,5;9,25\r\n;;;;\r\n",
            "Results\n\ntpot_ms, ttft_ms, note, output_tokens, input_tokens, concurrency\n9.25,\"1,234.5\",x,\"1,024\",8192.0,4\n# done\n",
            "| concurrency | input_tokens | output_tokens | ttft_ms | tpot_ms |\n|---|---|---|--:|---|\n| 4 | 8192 | 1024 | 1234.5 ms | 9.25 |",
        ] {
            assert_eq!(
                read(saved).unwrap().iter().map(|load| load.means).collect::<Vec<_>>(),
                [clean],
                "{saved}"
            );
        }
    }

    #[test]
    fn each_mistake_is_named_with_its_line() {
        for (table, cause) in [
            (CLEAN.replace(",tpot_ms", ""), "no column tpot_ms"),
            (CLEAN.replace("9.25", "n/a"), "line 2: tpot_ms is \"n/a\", which is not a number"),
            (CLEAN.replace("9.25", "NaN"), "line 2: the TPOT is NaN"),
            (CLEAN.replace("9.25", "0.00925"), "in seconds?"),
            (CLEAN.replace("9.25", "9,25"), "6 cells"),
            (CLEAN.replace("\n4", "\n0"), "the concurrency is 0"),
            (CLEAN.replace(',', "\t").replace("1234.5", "1,234"), "may group thousands"),
            (
                format!("server,{}b,4,1,2,3,4", CLEAN.replace("\n4", "\na,4")),
                "line 3: it is of another server",
            ),
            ("hello".into(), "needs the columns"),
        ] {
            let error = read(&table).err().unwrap();
            assert!(error.contains(cause), "{error}");
        }
    }
}
