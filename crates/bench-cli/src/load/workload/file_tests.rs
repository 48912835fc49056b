use std::io::Write;

use super::{Datasets, Order};
use crate::data::data_file::DataFile;
use crate::data::exit::Result;
use crate::data::plan::{Load, Pattern, StepPlan, Workload};
use crate::load::message::Role;
use crate::load::workload::{Conversation, PromptBuilder, conversations};

const SHUFFLED: Order = Order::Shuffled { seed: 0 };

fn read_as(name: &str, bytes: impl AsRef<[u8]>, order: Order, most_rows: usize) -> Result<DataFile> {
    read_into(&mut Datasets::default(), name, bytes, order, most_rows)
}

fn read_into(
    datasets: &mut Datasets,
    name: &str,
    bytes: impl AsRef<[u8]>,
    order: Order,
    most_rows: usize,
) -> Result<DataFile> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), bytes).unwrap();
    datasets.read(&folder.path().join(name), order, most_rows)
}

fn replay(content: &str, order: Order, count: usize) -> Vec<Conversation> {
    let mut builder = PromptBuilder::default();
    let workload = Workload {
        dataset: Some(read_into(&mut builder.datasets, "data", content, order, usize::MAX).unwrap()),
        ..Workload::default()
    };
    let pattern = if order == Order::ByTime { Pattern::Trace { speed: 1.0 } } else { Pattern::default() };
    conversations(
        &StepPlan { workload, load: Load { pattern, ..Load::default() }, ..StepPlan::default() },
        builder,
    )
    .take(count)
    .collect()
}

/// Each request's new text and output length.
fn turns(conversation: &Conversation) -> Vec<(String, u32)> {
    let prompts =
        [&conversation.opening].into_iter().chain(conversation.follow_ups.iter().map(|turn| &turn.prompt));
    prompts.map(|prompt| (prompt.text(), prompt.output_tokens)).collect()
}

#[test]
fn each_format_is_recognised_by_its_content() {
    let dialogue = r#"[{"conversations": [{"from": "gpt", "value": "stray"}, {"from": "human", "value": "Hi"},
        {"from": "gpt", "value": "twelve bytes"}, {"from": "human", "value": "More"}]}]"#;
    let cases: [(&str, &[(&str, u32)]); 11] = [
        (dialogue, &[("Hi", 3), ("More", 128)]),
        (
            r#"{"messages": [{"role": "system", "content": "S."}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}"#,
            &[("S.\n\nHi", 128)],
        ),
        (
            r#"{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "8 bytes."}]}"#,
            &[("Hi", 2)],
        ),
        (
            r#"{"custom_id": "1", "body": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 7}}"#,
            &[("Hi", 7)],
        ),
        (r#"{"prompt": "Hi", "output_tokens": 7}"#, &[("Hi", 7)]),
        (
            "{\"session_id\": 1, \"text\": \"Hi\", \"output_length\": 7}\n{\"session_id\": 1, \"text\": \"More\"}",
            &[("Hi", 7), ("More", 128)],
        ),
        (
            r#"{"turns": [{"text": "Hi", "output_length": 7}, {"text": "More", "delay": 5}]}"#,
            &[("Hi", 7), ("More", 128)],
        ),
        (r#"{"question_id": 81, "turns": ["Hi", "More"]}"#, &[("Hi", 128), ("More", 128)]),
        ("id,Prompt,Max Tokens\n1,\"Hi,\n\nthere\",7\n", &[("Hi,\n\nthere", 7)]),
        ("prompt\nHi, there\n", &[("Hi, there", 128)]),
        ("[INST] Shorten this, text, please.\n", &[("[INST] Shorten this, text, please.", 128)]),
    ];
    for (content, expected) in cases {
        let expected: Vec<_> = expected.iter().map(|(text, tokens)| (text.to_string(), *tokens)).collect();
        assert_eq!(turns(&replay(content, SHUFFLED, 1)[0]), expected, "{content}");
    }
}

#[test]
fn traces_keep_their_own_clock_and_units() {
    for content in [
        "{\"timestamp\": 9000, \"input_length\": 7, \"output_length\": 2}\n{\"timestamp\": 7500, \"input_length\": 5, \"output_length\": 1}",
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-02-29 23:59:59.0000000,5,1\n2024-03-01 00:00:00.5000000,7,2",
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n5,a,5,1,6,x\n6,b,9,0,9,x\n6.5,a,7,2,9,x",
    ] {
        let shape =
            |c: &Conversation| (c.at, c.opening.text().split_whitespace().count(), c.opening.output_tokens);
        assert_eq!(
            replay(content, Order::ByTime, 9).iter().map(shape).collect::<Vec<_>>(),
            [(0, 5, 1), (1_500_000, 7, 2)],
            "{content}"
        );
    }
}

#[test]
fn hash_ids_become_shared_prefixes() {
    let row = |at, ids| {
        format!(
            "{{\"timestamp\": {at}, \"input_length\": 1100, \"output_length\": 1, \"hash_ids\": {ids}}}\n"
        )
    };
    let trace = replay(&(row(0, "[0, 1, 2]") + &row(1, "[0, 1, 3]")), Order::ByTime, 2);
    let (first, second) = (trace[0].opening.text(), trace[1].opening.text());
    let common = first.split_whitespace().zip(second.split_whitespace()).take_while(|(a, b)| a == b).count();
    assert_eq!(
        (common, second.split_whitespace().count(), trace[1].opening.shared_tokens),
        (1024, 1100, 1024)
    );
}

#[test]
fn a34_a_cumulative_length_is_not_added_to_its_history() {
    let rows = "{\"session_id\": \"s\", \"timestamp\": 0, \"input_length\": 100, \"output_length\": 5}\n\
                {\"session_id\": \"s\", \"delay\": 20, \"input_length\": 250, \"output_length\": 5}";
    let Conversation { mut opening, mut follow_ups, .. } = replay(rows, Order::ByTime, 1).remove(0);
    let first = opening.text();
    assert_eq!(follow_ups[0].think_time, 20_000);
    opening.continue_with(Some(&"answer".into()), &Default::default(), follow_ups.remove(0));
    assert_eq!(opening.text().split_whitespace().count(), 250);
    assert!(opening.text().starts_with(&first));
}

#[test]
fn a_row_that_is_sent_again_is_new_to_a_cache_but_keeps_its_system_prompt() {
    let passes = replay(r#"{"system": "Be brief.", "prompt": "Hi"}"#, SHUFFLED, 3);
    let asked: Vec<&str> = passes.iter().map(|c| c.opening.messages[1].content.as_str()).collect();
    assert!(asked[0] == "Hi" && asked[1] != asked[2] && asked[1].ends_with(" Hi"), "{asked:?}");
    assert!(passes.iter().all(
        |c| (c.opening.messages[0].role, &*c.opening.messages[0].content) == (Role::System, "Be brief.")
    ));
}

#[test]
fn files_as_people_save_them_read_the_same() {
    let clean = "prompt,output_tokens\nCafé,1200\nTea,7\n";
    let utf16 = |bom: &[u8], order: fn(u16) -> [u8; 2]| {
        [bom, &clean.encode_utf16().flat_map(order).collect::<Vec<_>>()].concat()
    };
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(clean.as_bytes()).unwrap();
    let texts = [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace("1200", "1.2E+03"),
        clean.replace(',', ";").replace("1200", "1.200"),
        clean.replace(',', "\t").replace("1200", "1,200"),
        clean.replace("prompt,output_tokens", "\"PROMPT\", Output Tokens ").replace('7', "7.0"),
        format!("My prompts, March\n\nsep=,\n{}", clean.replace('\n', ",\n\n,,\n")),
        "[{\"Prompt\": \"Café\", \"outputTokens\": \"1200\"},\r\n{\"prompt\": \"Tea\", \"output_tokens\": 7.0}]".into(),
    ];
    let others = [
        utf16(b"\xff\xfe", u16::to_le_bytes),
        utf16(b"", u16::to_be_bytes),
        gzip.finish().unwrap(),
        b"prompt,output_tokens\nCaf\xe9,1200\nTea,7".to_vec(),
    ];
    let mut datasets = Datasets::default();
    let expected = read_into(&mut datasets, "data.csv", clean, SHUFFLED, 9).unwrap();
    let expected_rows = datasets.rows(&expected);
    for bytes in texts.map(String::into_bytes).into_iter().chain(others) {
        let file = read_into(&mut datasets, "data", &bytes, SHUFFLED, 9).unwrap();
        assert_eq!(datasets.rows(&file), expected_rows, "{}", String::from_utf8_lossy(&bytes));
        assert_eq!(file.fingerprint, expected.fingerprint);
    }
}

#[test]
fn a_bad_row_is_named_by_file_line_and_cause() {
    for (content, expected) in [
        ("{\"prompt\": \"a\"}\n\n{\"prompt\": \"b\"\n", "d.csv, line 3: not valid JSON"),
        ("{\"prompt\": \"a\"}\n{\"promt\": \"b\"}", "line 2: it has no prompt, only promt"),
        ("[\n{\"prompt\": \"a\"},\n{\"prompt\": \"b\",\n\"max_tokens\": -1}]", "line 3: `max_tokens` is -1"),
        ("[\n{\"prompt\": \"a\"},", "line 2: the file ends before its array does"),
        ("title\nprompt,output_tokens\n\"a\nb\",1\nc,many", "line 5: `output_tokens` is \"many\""),
        ("prompt;output_tokens\na;1.000", "line 2: `output_tokens` is \"1.000\""),
        ("prompt,output_tokens\na, b,1", "line 2: it has 3 cells"),
        ("prompt,output_tokens\n\"a,1\nb,2", "line 2: a quotation mark is never closed"),
        (
            "TIMESTAMP,ContextTokens,GeneratedTokens\n01/02/2024 10:00,5,1",
            "line 2: `TIMESTAMP` is \"01/02/2024 10:00\"",
        ),
        ("# prompts\n{\"prompt\": \"a\"}", "its JSON begins on line 2"),
        ("name,age\nx,1", "no header row names a known column"),
        ("prompt\n", "it holds no request"),
        ("PAR1", "not a text file"),
    ] {
        let message = read_as("d.csv", content, SHUFFLED, 9).unwrap_err().message;
        assert!(message.contains(expected), "{message}");
    }
    assert!(
        read_as("d", "Hi", Order::ByTime, 9).unwrap_err().message.contains("line 1: it has no `timestamp`")
    );
}

#[test]
fn a_sample_comes_from_the_whole_file_and_follows_the_seed() {
    let content: String =
        (0..4000).map(|row| format!("{{\"prompt\": \"x\", \"max_tokens\": {}}}\n", row + 1)).collect();
    let sample = |seed| read_as("d", &content, Order::Shuffled { seed }, 200).unwrap();
    assert_eq!((sample(1).requests, sample(1).kept), (4000, 200));
    assert!((1750.0..2250.0).contains(&sample(1).sample.mean_lengths().1));
    let rows = |seed| {
        let mut datasets = Datasets::default();
        let file = read_into(&mut datasets, "d", &content, Order::Shuffled { seed }, 200).unwrap();
        datasets.rows(&file)
    };
    assert!(rows(1) == rows(1) && rows(1) != rows(2));
}

proptest::proptest! {
    #[test]
    fn no_file_causes_a_panic(content in r#"(\[|\]|\{|\}|"|,|;|\n|\r|\\|:|é|prompt|turns|messages|input_length|timestamp|1|-)*"#) {
        let _ = (read_as("d", &content, SHUFFLED, 3), read_as("d.csv", &content, Order::ByTime, 3));
    }
}
