use std::io::Write;
use std::path::{Path, PathBuf};

use super::builder::PromptBuilder;
use super::conversation::{Conversation, Prompt, Turn};
use super::file::{Order, ReadOptions, TimeUnit};
use super::source::conversations;
use crate::data::data_file::DataFile;
use crate::data::exit::Result;
use crate::data::plan::{Load, Pattern, StepPlan, Workload};
use crate::data::units::SECOND;
use crate::load::message::Role;
use crate::load::protocol::Reply;

const SHUFFLED: Order = Order::Shuffled { seed: 0 };

/// A first request's time in milliseconds, its words and its output length.
type Arrival = (u64, usize, u32);

#[derive(Debug)]
struct Read {
    file: DataFile,
    conversations: Vec<Conversation>,
}

fn all(order: Order) -> ReadOptions {
    ReadOptions::new(order, usize::MAX)
}

/// Takes `count` conversations, or one pass through the file.
fn read_path(path: &Path, options: ReadOptions, count: Option<usize>) -> Result<Read> {
    let mut builder = PromptBuilder::default();
    let file = builder.datasets.read(path, options, &super::RowRules::default())?;
    let workload = Workload { dataset: Some(file.clone()), ..Workload::default() };
    let pattern =
        if options.order == Order::ByTime { Pattern::Trace { speed: 1.0 } } else { Pattern::default() };
    let step = StepPlan { workload, load: Load { pattern, ..Load::default() }, ..StepPlan::default() };
    let conversations = conversations(&step, builder).take(count.unwrap_or(file.kept as usize)).collect();
    Ok(Read { file, conversations })
}

fn read_some(
    name: &str,
    bytes: impl AsRef<[u8]>,
    options: ReadOptions,
    count: Option<usize>,
) -> Result<Read> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), bytes).unwrap();
    read_path(&folder.path().join(name), options, count)
}

fn read(name: &str, bytes: impl AsRef<[u8]>, options: ReadOptions) -> Result<Read> {
    read_some(name, bytes, options, None)
}

fn read_as(name: &str, bytes: impl AsRef<[u8]>, order: Order, most_rows: usize) -> Result<Read> {
    read(name, bytes, ReadOptions::new(order, most_rows))
}

fn replay(content: &str, order: Order, count: usize) -> Vec<Conversation> {
    read_some("data", content, all(order), Some(count)).unwrap().conversations
}

fn sample_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/samples/files").join(name)
}

fn sample(name: &str, options: ReadOptions) -> Read {
    read_path(&sample_path(name), options, None).unwrap()
}

impl Read {
    /// Each first request's text and output length, sorted.
    fn openings(&self) -> Vec<(String, u32)> {
        let mut openings: Vec<_> = self.conversations.iter().map(|first| turns(first).remove(0)).collect();
        openings.sort();
        openings
    }

    fn arrivals(&self) -> Vec<Arrival> {
        let arrival = |c: &Conversation| {
            (c.at / 1000, c.opening.text().split_whitespace().count(), c.opening.output_tokens)
        };
        self.conversations.iter().map(arrival).collect()
    }
}

fn answered(last: Prompt, next: Turn) -> Prompt {
    let mut reply = Reply::default();
    reply.text = "A".into();
    let mut prompt = next.following(last.messages, &reply);
    prompt.write();
    prompt
}

/// The text of each request, if every answer is "A".
fn sent(conversation: &Conversation) -> Vec<String> {
    let mut prompt = conversation.opening.clone();
    let mut texts = vec![prompt.text()];
    for turn in &conversation.follow_ups {
        prompt = answered(prompt, turn.clone());
        texts.push(prompt.text());
    }
    texts.iter().map(|text| text.replace("\n\n", " ")).collect()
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
    let trace = replay(&(row(0, "[0, 1, 2]") + &row(1000, "[0, 1, 3]")), Order::ByTime, 2);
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
    opening = answered(opening, follow_ups.remove(0));
    assert_eq!(opening.text().split_whitespace().count(), 250);
    assert!(opening.text().starts_with(&first));
}

#[test]
fn a_row_that_is_sent_again_is_new_to_a_cache_from_its_first_word() {
    let passes = replay(r#"{"system": "Be brief.", "prompt": "Hi"}"#, SHUFFLED, 3);
    let first: Vec<String> = passes.iter().map(|c| c.opening.messages[0].said()).collect();
    assert!(first[0] == "Be brief." && first[1] != first[2] && first[1].ends_with(" Be brief."), "{first:?}");
    assert!(
        passes.iter().map(|c| &c.opening.messages).all(|m| m[0].role == Role::System && m[1].said() == "Hi")
    );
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
        "{\n\"prompt\": \"Café\", \"output_tokens\": 1200\n}\n{\n\"prompt\": \"Tea\", \"output_tokens\": 7\n}\n".into(),
        "[{\"Prompt\": \"Café\", \"outputTokens\": \"1200\"},\r\n{\"prompt\": \"Tea\", \"output_tokens\": 7.0}]".into(),
    ];
    let others =
        [utf16(b"\xff\xfe", u16::to_le_bytes), utf16(b"\xfe\xff", u16::to_be_bytes), gzip.finish().unwrap()];
    let expected = read_as("data.csv", clean, SHUFFLED, 9).unwrap();
    for bytes in texts.map(String::into_bytes).into_iter().chain(others) {
        let read = read_as("data", &bytes, SHUFFLED, 9).unwrap();
        assert_eq!(read.conversations, expected.conversations, "{}", String::from_utf8_lossy(&bytes));
        assert_eq!(read.file.fingerprint, expected.file.fingerprint);
    }
}

#[test]
fn what_cannot_be_decoded_is_refused_with_the_way_to_save_it() {
    let cases: [(&[u8], &str); 8] = [
        (b"Tea\nCaf\xe9", "line 2: it is not UTF-8 text; save it as UTF-8"),
        (b"prompt,max_tokens\nCaf\xe9,1", "line 2: it is not UTF-8 text; save it as UTF-8"),
        (b"[{\"prompt\": \"Caf\xe9\"}]", "save it as UTF-8"),
        (b"T\0e\0a\0", "save it as UTF-8"),
        (b"\0T\0e\0a", "save it as UTF-8"),
        (b"[\"a\", \"b\",]", "no comma after the last item"),
        (b"{\"prompt\": \"a\"},\n{\"prompt\": \"b\"}", "no comma after the last item or after a line"),
        (b"{\"prompt\": \"a\"}\n{\"prompt\": \"b\"},", "line 2: not valid JSON"),
    ];
    for (bytes, expected) in cases {
        let message = read("d", bytes, all(SHUFFLED)).unwrap_err().message;
        assert!(message.contains(expected), "{message}");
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
        ("# prompts\n{\"prompt\": \"a\"}", "its JSON begins on line 2"),
        ("name,age\nx,1", "no header row names a known column"),
        ("prompt\n", "it holds no request"),
        ("PAR1", "cannot read it as Parquet"),
        ("p\0\0r", "not UTF-8 text"),
        ("PK\x03\x04", "Excel workbook"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("<!DOCTYPE html>\n", "it is HTML"),
        ("prompt,max_tokens\r\n\r\na,1\r\n\r\nb,x\r\n", "line 5: `max_tokens`"),
        ("prompt,prompt\na,b", "two columns are called `prompt`"),
        (r#"{"data": [{"prompt": "a"}, {"promt": "b"}]}"#, "item 2 of `data`: it has no prompt"),
        (
            r#"{"id": "x", "requests": [{"t": 0, "in": 9, "out": 2}, {"t": 1, "in": 9}]}"#,
            "request 2: it has no `out`",
        ),
        (r#"{"conversation_id": "x", "turn": 1, "role": "usr", "content": "a"}"#, "`role` is \"usr\""),
        (r#"{"text": "a", "audio": "a.wav"}"#, "`audio` is a.wav: there is no such file"),
        (r#"{"text": "a", "video": "a.mp4"}"#, "video is not supported"),
        (
            r#"{"text": "a", "image": "data:image/png;base64,aGVsbG8gdGhlcmUsIGZyaWVuZA=="}"#,
            "not a JPEG, PNG",
        ),
        (r#"{"messages": [{"role": "user", "content": "a", "images": ["b.png"]}]}"#, "b.png"),
    ] {
        let message = read_as("d.csv", content, SHUFFLED, 9).unwrap_err().message;
        assert!(message.contains(expected), "{message}");
    }
    let ambiguous =
        read_as("d.csv", "TIMESTAMP,ContextTokens,GeneratedTokens\n01/02/2024 10:00,5,1", Order::ByTime, 9);
    assert!(ambiguous.unwrap_err().message.contains("line 2: `TIMESTAMP` is \"01/02/2024 10:00\""));
    assert!(
        read_as("d", "Hi", Order::ByTime, 9).unwrap_err().message.contains("line 1: it has no `timestamp`")
    );
}

#[test]
fn a_sample_comes_from_the_whole_file_and_follows_the_seed() {
    let content: String =
        (0..4000).map(|row| format!("{{\"prompt\": \"x\", \"max_tokens\": {}}}\n", row + 1)).collect();
    let sample = |seed| read_as("d", &content, Order::Shuffled { seed }, 200).unwrap();
    let first = sample(1);
    assert_eq!((first.file.requests, first.file.kept), (4000, 200));
    assert!((1750.0..2250.0).contains(&first.file.sample.mean_lengths().1));
    assert!(first.conversations == sample(1).conversations && first.conversations != sample(2).conversations);
}

#[test]
fn fingerprints_are_those_of_release_0_1_0() {
    for (name, order, fingerprint) in [
        ("epoch-seconds.jsonl", SHUFFLED, "6fc32e2a"),
        ("bailian.jsonl", SHUFFLED, "96fe1530"),
        ("vllm-multi-turn.json", SHUFFLED, "ac5272cb"),
        ("session-timestamps.jsonl", Order::ByTime, "8a5992f3"),
        ("session-whole-history.jsonl", Order::ByTime, "867bb3d5"),
    ] {
        assert_eq!(sample(name, all(order)).file.fingerprint, fingerprint, "{name}");
    }
    let split = ReadOptions { turn_by_turn: true, ..all(SHUFFLED) };
    assert_eq!(
        sample("vllm-multi-turn.json", split).file,
        sample("vllm-multi-turn.json", all(SHUFFLED)).file
    );
}

#[test]
fn a_long_trace_in_any_order_is_replayed_whole_and_in_order() {
    const ROWS: u64 = 2000;
    // Rows of 1 kB, so that they outgrow what is sorted in memory. Each session's second row is far from its first.
    let text = "x".repeat(1000);
    let first = |n: u64| {
        format!(
            r#"{{"session_id": {n}, "timestamp": {}, "prompt": "{text}", "max_tokens": {}}}"#,
            n * 1000,
            n + 1
        )
    };
    let second = |n: u64| format!(r#"{{"session_id": {n}, "prompt": "{n}"}}"#);
    let rows: Vec<String> = (0..ROWS).map(|n| first(n * 777 % ROWS)).chain((0..ROWS).map(second)).collect();
    let trace = read("d", rows.join("\n"), all(Order::ByTime)).unwrap();
    assert_eq!((trace.file.requests, trace.conversations.len() as u64), (2 * ROWS, ROWS));
    for (conversation, n) in trace.conversations.iter().zip(0_u64..) {
        assert_eq!(conversation.at, n * SECOND);
        assert_eq!(turns(conversation), [(text.clone(), n as u32 + 1), (n.to_string(), 128)]);
    }
}

#[test]
fn a_trace_cut_to_a_count_keeps_its_earliest_rows() {
    let trace = read_as("d", "timestamp,isl,osl\n9,5,3\n1,5,1\n4,5,2", Order::ByTime, 2).unwrap();
    assert_eq!(trace.arrivals(), [(0, 5, 1), (3000, 5, 2)]);
    assert_eq!((trace.file.requests, trace.file.kept, trace.file.sample.span().0), (3, 2, 3 * SECOND));
}

#[test]
fn a_text_trace_knows_the_prefixes_that_it_sent() {
    let row =
        |at, start: &str| format!("{{\"timestamp\": {at}, \"prompt\": \"{}{at}\"}}\n", start.repeat(640));
    let trace = replay(&(row(0, "a") + &row(1000, "b") + &row(2000, "a")), Order::ByTime, 3);
    assert_eq!(trace.iter().map(|c| c.opening.shared_tokens).collect::<Vec<_>>(), [0, 0, 644 / 3]);
}

#[test]
fn traces_of_other_tools_play_on_their_own_clock() {
    let two = [(0, 5, 1), (1500, 7, 2)];
    let cases: [(&str, &[Arrival]); 7] = [
        // The third row follows the first, as a turn of its session.
        ("bailian.jsonl", &[(0, 40, 12), (1250, 20, 9), (6000, 33, 8)]),
        ("epoch-seconds.jsonl", &[(0, 1, 5), (30_500, 1, 5), (3_600_000, 1, 5)]),
        ("vidur.csv", &[(0, 60, 10), (1500, 90, 12)]),
        ("litellm-spend.jsonl", &[(0, 40, 12), (2000, 90, 30), (4000, 25, 9)]),
        ("trace-snappy.parquet", &two),
        ("trace-gzip.parquet", &two),
        ("trace-zstd.parquet", &two),
    ];
    for (name, expected) in cases {
        assert_eq!(sample(name, all(Order::ByTime)).arrivals(), expected, "{name}");
    }
}

fn span_ms(name: &str, times: [&str; 2], options: ReadOptions) -> Result<u64> {
    let row = |at| format!("{{\"{name}\": {at}, \"input_length\": 5, \"output_length\": 1}}\n");
    Ok(read("d", times.map(row).concat(), options)?.file.sample.span().0 / 1000)
}

#[test]
fn a_time_unit_comes_from_the_flag_the_name_or_an_epoch() {
    let trace = all(Order::ByTime);
    for (name, times) in [
        ("timestamp", ["0", "2500"]),
        ("timestamps", ["0", "2500"]),
        ("timestamp_s", ["0", "2.5"]),
        ("Arrival Time (us)", ["0", "2500000"]),
        ("ts", ["1700000000", "1700000002.5"]),
        ("timestamp", ["1700000000000", "1700000002500"]),
        ("start_time", ["1700000000000000", "1700000002500000"]),
        ("timestamp", ["1700000000000000000", "1700000002500000000"]),
        ("created_at", ["\"2026-03-02 10:00:00 UTC\"", "\"2026-03-02T11:00:02.5+01:00\""]),
    ] {
        assert_eq!(span_ms(name, times, trace).unwrap(), 2500, "{name} {times:?}");
    }
    let timed_trace = ReadOptions { format: "timed_trace".parse().ok(), ..trace };
    let with_flag = ReadOptions { time_unit: Some(TimeUnit::MILLISECONDS), ..timed_trace };
    assert_eq!(
        [timed_trace, with_flag].map(|options| span_ms("timestamp", ["1", "4"], options).unwrap()),
        [3000, 3]
    );
}

#[test]
fn an_absurd_reading_of_times_is_refused() {
    for times in [["0", "6.0"], ["0", "9000000000"], ["1700000000", "0"]] {
        let message = span_ms("timestamp", times, all(Order::ByTime)).unwrap_err().message;
        assert!(message.contains("--time-unit"), "{message}");
    }
    let five_minutes: String =
        (0..300).map(|at| format!("{{\"timestamp\": {at}, \"prompt\": \"a\"}}\n")).collect();
    assert!(read("d", five_minutes, all(Order::ByTime)).unwrap_err().message.contains("spans 299 ms"));
    assert_eq!(span_ms("timestamp", ["7", "7"], all(Order::ByTime)).unwrap(), 0);
}

#[test]
fn logs_without_content_give_their_lengths() {
    for row in [
        r#"{"created": 1700000000, "usage": {"prompt_tokens": 5, "completion_tokens": 2}}"#,
        r#"{"timestamp": 0, "messages": [], "prompt_tokens": 5, "completion_tokens": 2}"#,
        r#"{"timestamp": 0, "messages": [{"role": "user", "content": "redacted-by-litellm"}], "prompt_tokens": 5, "completion_tokens": 2}"#,
        "timestamp,input,output\n0,5,2",
        "timestamp,round_idx,prefix_len,input_len,output_len\n0,1,3,2,2",
    ] {
        assert_eq!(read("d", row, all(Order::ByTime)).unwrap().arrivals(), [(0, 5, 2)], "{row}");
    }
}

#[test]
fn datasets_of_other_tools_give_their_prompts_and_lengths() {
    let cases: [(&str, &[(&str, u32)]); 3] = [
        ("guidellm-columns.jsonl", &[("name a bird", 9), ("name a fruit", 7)]),
        ("prompts-list.json", &[("first one", 128), ("second one", 128), ("third", 128)]),
        ("messages-snappy.parquet", &[("Café", 7), ("S.\n\nTea", 128)]),
    ];
    for (name, expected) in cases {
        let expected: Vec<_> = expected.iter().map(|(text, tokens)| (text.to_string(), *tokens)).collect();
        assert_eq!(sample(name, all(SHUFFLED)).openings(), expected, "{name}");
    }
    let message = read_path(&sample_path("with-image.jsonl"), all(SHUFFLED), None).unwrap_err().message;
    assert!(message.contains("cat.png"), "{message}");
}

#[test]
fn a_list_under_one_key_is_its_rows() {
    let requests = |content: &str| read("d", content, all(SHUFFLED)).unwrap().file.requests;
    assert_eq!(requests(r#"{"version": 1, "tags": ["x"], "data": [{"prompt": "a"}, {"prompt": "b"}]}"#), 2);
    assert_eq!(requests(r#"{"my_cases": ["a", "b"]}"#), 2);
    assert_eq!(requests(r#"{"texts": ["a", "b"]}"#), 2);
    assert_eq!(requests(r#"{"prompt": "a", "examples": ["b", "c"]}"#), 1);
    assert_eq!(requests(r#"{"texts": ["a", "b"], "output_length": 3}"#), 1);
    let long = serde_json::json!({"name": "x", "prompts": vec!["a".repeat(1000); 300]});
    assert_eq!(requests(&long.to_string()), 300);
    let shared = read("d", r#"{"prompts": ["a", "b"], "max_tokens": 7}"#, all(SHUFFLED)).unwrap();
    assert_eq!(shared.openings(), [("a".into(), 7), ("b".into(), 7)]);
}

#[test]
fn prompts_with_commas_are_no_table() {
    let content = std::fs::read(sample_path("text-taken-for-table.txt")).unwrap();
    for name in ["d.txt", "d"] {
        assert_eq!(read(name, &content, all(SHUFFLED)).unwrap().file.requests, 5);
    }
    let requests = |format: &str| {
        let options = ReadOptions { format: format.parse().ok(), ..all(SHUFFLED) };
        read("d.txt", "id,text\n1,a", options).unwrap().file.requests
    };
    assert_eq!(["text", "csv"].map(requests), [2, 1]);
}

#[test]
fn a_session_sends_its_history_once() {
    for order in [Order::ByTime, SHUFFLED] {
        let whole = sample("session-whole-history.jsonl", all(order));
        assert_eq!(sent(&whole.conversations[0]), ["ONE", "ONE a1 TWO", "ONE a1 TWO a2 THREE"]);
    }
    let rows = "{\"session_id\": 1, \"system\": \"S\", \"text\": \"ONE\"}\n{\"session_id\": 1, \"system\": \"S\", \"text\": \"TWO\"}";
    assert_eq!(sent(&replay(rows, SHUFFLED, 1)[0]), ["S ONE", "S ONE A TWO"]);
}

#[test]
fn a_later_turn_of_a_trace_keeps_its_time() {
    let listed = r#"{"turns": [{"text": "ONE", "timestamp": 500}, {"text": "TWO", "timestamp": 3500}]}"#;
    let traces = [
        sample("session-timestamps.jsonl", all(Order::ByTime)),
        read("d", listed, all(Order::ByTime)).unwrap(),
    ];
    for trace in traces {
        assert_eq!(sent(&trace.conversations[0]), ["ONE", "ONE A TWO"]);
        assert_eq!(trace.conversations[0].follow_ups[0].not_before, 3 * SECOND);
        assert_eq!(trace.file.sample.span().0, 3 * SECOND);
    }
}

#[test]
fn messages_are_replayed_turn_by_turn_when_turns_are_asked_for() {
    let requests = |options| turns(&sample("vllm-multi-turn.json", options).conversations[0]);
    let expected = [("Name a river.".into(), 4), ("How long is it?".into(), 3), ("And how deep?".into(), 3)];
    assert_eq!(requests(ReadOptions { turn_by_turn: true, ..all(SHUFFLED) }), expected);
    assert_eq!(requests(ReadOptions { format: "vllm-multi-turn".parse().ok(), ..all(SHUFFLED) }), expected);
    assert_eq!(requests(all(SHUFFLED)).len(), 1);
}

#[test]
fn vllms_spec_bench_and_timed_trace_files_are_read() {
    let spec_bench =
        r#"{"question_id": 1, "category": "qa", "turns": ["Hi", "More"], "reference": [["x"], "y"]}"#;
    let questions =
        read("d", spec_bench, ReadOptions { format: "spec_bench".parse().ok(), ..all(SHUFFLED) }).unwrap();
    assert_eq!(sent(&questions.conversations[0]), ["Hi", "Hi A More"]);

    let rows = "{\"timestamp\": 1.0, \"input_length\": 32, \"output_length\": 2, \"hash_ids\": [7, 8]}\n\
                {\"timestamp\": 2.5, \"input_length\": 40, \"output_length\": 3, \"hash_ids\": [7, 9, 10]}";
    let trace =
        read("d", rows, ReadOptions { format: "timed-trace".parse().ok(), ..all(Order::ByTime) }).unwrap();
    assert_eq!(trace.arrivals(), [(0, 32, 2), (1500, 40, 3)]);
    assert_eq!(trace.conversations[1].opening.shared_tokens, 16);
}

proptest::proptest! {
    #[test]
    fn no_file_causes_a_panic(content in r#"(\[|\]|\{|\}|"|,|;|\n|\r|\\|:|é|prompt|turns|messages|input_length|timestamp|1|-)*"#) {
        let _ = (read_as("d", &content, SHUFFLED, 3), read_as("d.csv", &content, Order::ByTime, 3));
    }
}
