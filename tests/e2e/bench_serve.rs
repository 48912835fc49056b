//! `bench serve`: what a line of vLLM's sends, and the result file that it leaves.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};

use crate::support::Sandbox;
use crate::support::mock::{Mock, Request};

fn line(mock: &Mock, flags: &str) -> String {
    format!("bench serve --base-url {} {flags}", mock.url)
}

/// Gives the requests of the load, as they arrived.
fn sent(sandbox: &Sandbox, flags: &str) -> Vec<Request> {
    let mock = Mock::healthy();
    sandbox.measure(&line(&mock, flags));
    mock.load()
}

fn prompts(requests: &[Request]) -> Vec<&str> {
    requests.iter().map(|request| request.body["prompt"].as_str().unwrap()).collect()
}

#[test]
fn a_line_sends_what_vllm_would_and_writes_its_result_file() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    let flags = "--backend vllm --model org/real --served_model_name mock --random-input 20 --random-output 5 \
                 --num-prompt 6 --max-concurrency 2 --top-k -1 --top_p=0.9 --extra-body.seed 7 \
                 --header X-A=1 Authorization=abc --save-result --result-dir results --metadata tp=2 note=a=b hf_token=hf_0123456789 \
                 --percentile-metrics ttft,e2el --metric-percentiles 50,99.9 --goodput ttft:1e9";
    sandbox.run(&line(&mock, &format!("{flags} --out run"))).exits(0).says("Request goodput").says("p99.9");
    let request = &mock.load()[0];
    assert!(request.head.starts_with("post /v1/completions ") && request.head.contains("x-a: 1"));
    let fields = ["model", "max_tokens", "ignore_eos", "temperature", "top_k", "top_p", "seed"];
    assert_eq!(json!(fields.map(|field| &request.body[field])), json!(["mock", 5, true, null, -1, 0.9, 7]));
    assert!(!sandbox.read("run/run.json").contains("=abc"));

    let files: Vec<_> =
        sandbox.path("results").read_dir().unwrap().map(|file| file.unwrap().file_name()).collect();
    let [name] = &files[..] else { panic!("{files:?}") };
    let name = name.to_str().unwrap();
    assert!(name.starts_with("vllm-infqps-concurrency2-real-20") && name.ends_with(".json"), "{name}");
    let result = sandbox.json(&format!("results/{name}"));
    let keys = ["backend", "model_id", "tp", "note", "completed", "total_input_tokens", "max_concurrency"];
    assert_eq!(json!(keys.map(|key| &result[key])), json!(["vllm", "org/real", "2", "a=b", 6, 120, 2]));
    assert!(!format!("{result}{}", sandbox.read("run/run.json")).contains("hf_0123456789"));
    assert_eq!(result["request_goodput"], result["request_throughput"]);
    assert!(result["p99.9_e2el_ms"].is_f64() && result.get("mean_tpot_ms").is_none());
}

#[test]
fn a_result_is_appended_as_a_line_or_replaces_the_file_and_missed_goodput_is_no_failure() {
    let sandbox = Sandbox::new();
    let flags = "--num-prompts 2 --input-len 9 --output-len 3 --result-filename r.json --goodput e2el:0";
    sandbox.write("r.json", r#"{"from": "vllm"}"#);
    for _ in 0..2 {
        sent(&sandbox, &format!("{flags} --append-result"));
    }
    let lines = sandbox.lines("r.json");
    assert_eq!(
        (lines.len(), &lines[2]["request_goodput"], &lines[2]["max_concurrency"]),
        (3, &json!(0.0), &Value::Null)
    );
    sent(&sandbox, &format!("{flags} --save-result --save-detailed"));
    assert_eq!(sandbox.json("r.json")["output_lens"], json!([3, 3]));
}

#[test]
fn a_result_that_cannot_be_written_is_found_before_any_load() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    sandbox.write("file", "");
    sandbox
        .run(&line(&mock, "--num-prompts 1 --save-result --result-dir file"))
        .exits(2)
        .says("--result-dir");
    assert!(mock.load().is_empty());
}

#[test]
fn a_ramp_shortens_the_gaps_request_by_request() {
    let sandbox = Sandbox::new();
    sent(
        &sandbox,
        "--ramp-up-strategy exponential --ramp-up-start-rps 25 --ramp-up-end-rps 200 --burstiness inf \
         --num-prompts 4 --input-len 9 --output-len 3 --save-result --result-filename r.json",
    );
    let mut planned: Vec<u64> = sandbox
        .lines("run/requests.jsonl")
        .iter()
        .map(|record| record["planned_us"].as_u64().unwrap())
        .collect();
    planned.sort();
    assert_eq!(planned.windows(2).map(|pair| pair[1] - pair[0]).collect::<Vec<_>>(), [20_000, 10_000, 5000]);
    let result = sandbox.json("r.json");
    assert_eq!(
        (&result["ramp_up_strategy"], &result["rps_change_events"][175]["rps"]),
        (&json!("exponential"), &json!(200))
    );
    sandbox.run("report run").exits(0).says("ramp 25..200/s");
}

#[test]
fn prefix_repetition_gives_every_prefix_the_same_number_of_prompts() {
    let requests = sent(
        &Sandbox::new(),
        "--dataset-name prefix_repetition --prefix-repetition-prefix-len 30 --prefix-repetition-suffix-len 10 \
         --prefix-repetition-num-prefixes 6 --prefix-repetition-output-len 3 --num-prompts 20",
    );
    let mut uses = BTreeMap::<_, u32>::new();
    requests.iter().for_each(|request| *uses.entry(request.words()[..30].to_vec()).or_default() += 1);
    assert_eq!(uses.into_values().collect::<Vec<_>>(), [3; 6]);
    assert!(
        requests.iter().all(|request| request.words().len() == 40 && request.body["ignore_eos"].is_null())
    );
}

#[test]
fn sonnet_prompts_are_lines_of_the_file_behind_one_prefix() {
    let sandbox = Sandbox::new();
    let lines: Vec<String> = (0..300).map(|line| format!("Line {line}, of five words")).collect();
    sandbox.write("poem.txt", lines.join("\n"));
    let requests = sent(&sandbox, "--dataset-name sonnet --dataset-path poem.txt --num-prompts 5");
    let distinct = |words: usize| {
        requests.iter().map(|request| request.words()[..words].to_vec()).collect::<HashSet<_>>().len()
    };
    assert_eq!((distinct(200), distinct(550)), (1, 5));
    assert!(requests.iter().all(|request| (request.words().len(), request.output_tokens()) == (550, 150)));
    assert!(
        prompts(&requests)
            .iter()
            .flat_map(|prompt| prompt.trim().lines())
            .all(|line| lines.iter().any(|known| known == line))
    );
    assert!(sandbox.json("run/run.json")["plan"]["steps"][0]["workload"]["corpus"].is_string());
}

#[test]
fn spec_bench_sends_the_first_turns_of_one_category() {
    let sandbox = Sandbox::new();
    let row = |number: u32| {
        let category = if number.is_multiple_of(2) { "math" } else { "qa" };
        format!(
            "{}\n",
            json!({"question_id": number, "category": category, "turns": [format!("first {number}"), "second"]})
        )
    };
    sandbox.write("q.jsonl", (0..10).map(row).collect::<String>());
    let flags = "--dataset-name spec_bench --dataset-path q.jsonl --max-concurrency 1 --disable-shuffle";
    for count in ["--num-prompts -1", "--no-oversample"] {
        let requests = sent(&sandbox, &format!("{flags} {count} --spec-bench-category qa"));
        assert_eq!(prompts(&requests), ["first 1", "first 3", "first 5", "first 7", "first 9"]);
        assert_eq!(requests[0].output_tokens(), 256);
    }
    assert_eq!(sent(&sandbox, &format!("{flags} --num-prompts 12")).len(), 12);
    sandbox
        .run(&format!("bench serve {flags} --spec-bench-category poetry --dry-run"))
        .exits(2)
        .says("`category` is not poetry");
}

#[test]
fn sharegpt_leaves_out_the_long_conversations_and_custom_takes_lengths_on_request() {
    let sandbox = Sandbox::new();
    let row = |prompt: &str, answer_words: usize| {
        let turns =
            [("human", prompt), ("gpt", &" the".repeat(answer_words)), ("human", "more"), ("gpt", "yes")];
        json!({"conversations": turns.map(|(from, value)| json!({"from": from, "value": value}))})
    };
    sandbox.write(
        "s.json",
        json!([row("short", 20), row(&" the".repeat(1100), 20), row("long answer", 2100)]).to_string(),
    );
    assert_eq!(
        prompts(&sent(&sandbox, "--dataset-name sharegpt --dataset-path s.json --no-oversample")),
        ["short"]
    );
    sandbox.write("c.jsonl", r#"{"prompt": "hello", "output_tokens": 11}"#);
    for (flag, tokens) in [("", 256), ("--custom-output-len -1", 11)] {
        let requests =
            sent(&sandbox, &format!("--dataset-name custom --dataset-path c.jsonl --num-prompts 1 {flag}"));
        assert_eq!(requests[0].output_tokens(), tokens);
    }
}

#[test]
fn a_timed_trace_keeps_its_clock_in_the_unit_and_under_the_names_given() {
    let sandbox = Sandbox::new();
    for (multiplier, later) in [("1", 0.06), ("0.001", 60.0), ("0.02", 3.0)] {
        let row = |at: f64, ids| json!({"t": at, "in": 32, "output_length": 3, "hash_ids": ids});
        sandbox.write("t.jsonl", format!("{}\n{}\n", row(0.0, [1, 2]), row(later, [1, 3])));
        let requests = sent(
            &sandbox,
            &format!(
                "--dataset-name timed_trace --dataset-path t.jsonl --timed-trace-sec-multiplier {multiplier} \
                 --timed-trace-label-timestamp t --timed-trace-label-input-length in"
            ),
        );
        let [first, second] = [0, 1].map(|place| requests[place].words());
        assert!(first[..16] == second[..16] && first[16..] != second[16..] && first.len() == 32);
        let planned = |record: &Value| record["planned_us"].as_u64().unwrap();
        let records = sandbox.lines("run/requests.jsonl");
        assert_eq!(planned(&records[0]).abs_diff(planned(&records[1])), 60_000, "{multiplier}");
    }
}

#[test]
fn sweep_points_to_the_command_that_has_vllms_defaults() {
    let sandbox = Sandbox::new();
    let pointer = "llmbench bench serve";
    for line in
        ["sweep --num-prompts 4", "sweep --random-input 4", "run chat --base-url h:1", "search --ignore-eos"]
    {
        sandbox.run(&format!("{line} --dry-run")).exits(2).says(pointer);
    }
    sandbox.run("sweep --serv x").exits(2).says("'--serve'");
    sandbox.run("sweep --max-concurrency 4 --dry-run").exits(2).says("use --concurrency");
    for (line, code) in
        [("sweep --model m --rate 1/s --max-concurrency 2 --dry-run", 0), ("sweep --nonsense", 2)]
    {
        assert!(!sandbox.run(line).exits(code).stderr.contains(pointer), "{line}");
    }
    sandbox.run("bench serve --dry-run").exits(0).says("http://127.0.0.1:8000").says("openai-completions");
}

#[test]
fn a_flag_without_effect_gets_a_note() {
    let sandbox = Sandbox::new();
    for (flags, note) in [
        ("--sharegpt-output-len 9", "--sharegpt-output-len has no effect with --dataset-name random"),
        ("--hf-split train", "--hf-split has no effect"),
        ("--dataset-name prefix_repetition --input-len 9", "--input-len has no effect"),
        ("--burstiness 2", "--burstiness has no effect without a rate"),
        ("--result-filename r.json", "--result-filename has no effect without --save-result"),
    ] {
        sandbox.run(&format!("bench serve {flags} --dry-run")).exits(0).says(note);
    }
    let line =
        "bench serve --random-input-len 9 --request-rate 1 --burstiness 2 --trust-remote-code --dry-run";
    assert_eq!(sandbox.run(line).exits(0).stderr, "");
}
