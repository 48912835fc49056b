//! Datasets, traces, tokenizers, capacity, and moving over from vLLM.

use serde_json::{Value, json};

use crate::support::mock::Mock;
use crate::support::{Ran, Sandbox, wait_until};

const ROWS: &str = "prompt,output_tokens\none,5\ntwo words,50\nthree more words,500\n";

#[test]
fn a34_rows_keep_their_lengths_and_running_out_is_said() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    sandbox.write("rows.csv", ROWS);
    let sweep = format!("sweep --url {} --dataset rows.csv", mock.url);
    let step = &sandbox.measure(&sweep)["steps"][0];
    assert_eq!(
        (&step["requests"]["ok"], &step["input_tokens"], &step["output_tokens"]),
        (&json!(3), &json!(6), &json!(555))
    );
    sandbox
        .run(&format!("{sweep} -n 10"))
        .exits(0)
        .says("rows will be reused")
        .says("7 requests reused its rows");
    assert_eq!(sandbox.measure(&format!("{sweep} --output-tokens 2"))["steps"][0]["output_tokens"], 6);
}

#[test]
fn a32_a_bad_file_and_a_dry_run_send_nothing() {
    let (sandbox, mock) = (Sandbox::new(), Mock::start(|_, _| panic!("a request was sent")));
    sandbox.write("bad.csv", format!("{ROWS}four,lots\n"));
    sandbox.write("rows.csv", ROWS);
    sandbox
        .run(&format!("sweep --url {} --dataset bad.csv", mock.url))
        .exits(2)
        .says("bad.csv, line 5: `output_tokens` is \"lots\"");
    let ran = sandbox.run(&format!("sweep --url {} --dataset rows.csv --rate 1/min --dry-run", mock.url));
    ran.exits(0).says("rate 1/min").says("estimated duration 3 min");
    assert!(!sandbox.path("runs").exists());
}

#[test]
fn a_trace_is_planned_on_its_own_clock() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    sandbox.write("trace.csv", "Timestamp,Request tokens,Response tokens\n100,30,3\n101,20,2\n130,10,1\n");
    let step =
        &sandbox.measure(&format!("sweep --url {} --trace trace.csv --speed 100", mock.url))["steps"][0];
    assert_eq!((&step["input_tokens"], &step["output_tokens"]), (&json!(60), &json!(6)));
    let mut planned: Vec<u64> = sandbox
        .lines("run/requests.jsonl")
        .iter()
        .map(|record| record["planned_us"].as_u64().unwrap())
        .collect();
    planned.sort();
    assert_eq!([planned[1] - planned[0], planned[2] - planned[0]], [10_000, 300_000]);
}

fn sample(name: &str) -> String {
    format!("'{}/../../tests/samples/files/{name}'", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn what_was_made_of_a_file_is_said() {
    let sandbox = Sandbox::new();
    let dry_run = |flags: &str| sandbox.run(&format!("sweep --url 127.0.0.1:9 --dry-run {flags}"));
    dry_run(&format!("--trace {}", sample("bailian.jsonl")))
        .exits(0)
        .says("spans 6 s, with `timestamp` read as seconds (Bailian's layout)")
        .says("are not used: `type`, `turn`");
    dry_run(&format!("--trace {}", sample("session-timestamps.jsonl")))
        .exits(0)
        .says("as milliseconds (assumed");
    dry_run(&format!("--dataset {} --turns 3", sample("vllm-multi-turn.json")))
        .exits(0)
        .says("holds 3 requests");
    dry_run(&format!("--dataset {}", sample("vllm-multi-turn.json")))
        .exits(0)
        .says("each is sent as one request");

    sandbox
        .write("t.jsonl", "{\"timestamp\": 0, \"prompt\": \"a\"}\n{\"timestamp\": 4.5, \"prompt\": \"b\"}");
    dry_run("--trace t.jsonl").exits(2).says("spans 4.5 ms").says("--time-unit");
    dry_run("--trace t.jsonl --time-unit s").exits(0).says("spans 4.5 s");
    dry_run("--trace t.jsonl --dataset-format timed_trace").exits(0).says("spans 4.5 s");
    dry_run("--trace t.jsonl --dataset-format xml").exits(2).says("the formats are");
    sandbox.write("gap.csv", format!("{ROWS}four,\nfive,\n"));
    dry_run("--dataset gap.csv").exits(0).says("2 requests of gap.csv have no output length");
    dry_run("--time-unit s").exits(2).says("--trace");
}

#[test]
fn a_damaged_parquet_file_is_refused_without_a_panic() {
    let mut bytes = include_bytes!("../samples/files/messages-snappy.parquet").to_vec();
    // A definition level beyond the schema's depth, on which the parquet crate panics.
    bytes[126] = 83;
    let sandbox = Sandbox::new();
    sandbox.write("bad.parquet", bytes);
    let ran = sandbox.run("sweep --url 127.0.0.1:9 --dry-run --dataset bad.parquet");
    ran.exits(2).says("bad.parquet, row 1: cannot read it as Parquet");
    assert!(!ran.stderr.contains("panicked"), "{}", ran.stderr);
}

#[test]
fn a_later_turn_waits_for_its_time() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    sandbox.measure(&format!(
        "sweep --url {} --trace {} --speed 4",
        mock.url,
        sample("session-timestamps.jsonl")
    ));
    let planned: Vec<u64> = sandbox
        .lines("run/requests.jsonl")
        .iter()
        .map(|record| record["planned_us"].as_u64().unwrap())
        .collect();
    assert!(planned[1] - planned[0] >= 750_000, "{planned:?}");
}

#[test]
fn a_piped_trace_is_replayed_by_every_step() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    let parquet = sample("trace-snappy.parquet");
    for pipe in ["printf 'timestamp,isl,osl\\n2,7,2\\n1,5,1\\n' |".to_owned(), format!("cat {parquet} |")] {
        let _ = std::fs::remove_dir_all(sandbox.path("run"));
        let line = format!("sweep --url {} --trace /dev/stdin --speed 50,100 --warmup 3 --out run", mock.url);
        Ran::from(sandbox.command_after(&pipe, &line).output().unwrap()).exits(0);
        let run = sandbox.json("run/run.json");
        assert_eq!([0, 1].map(|step| run["steps"][step]["input_tokens"].as_u64()), [Some(12); 2]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn ten_times_the_rows_of_a_trace_take_little_more_memory() {
    let sandbox = Sandbox::new();
    let peak_kb = |rows: u64| {
        let text = "word ".repeat(1000);
        let row =
            |n| format!("{}\n", json!({"session_id": n, "timestamp": (rows - n) * 1000, "prompt": text}));
        sandbox.write("trace.jsonl", (0..rows).map(row).collect::<String>());
        let mut child =
            sandbox.command("sweep --url 127.0.0.1:9 --trace trace.jsonl --dry-run").spawn().unwrap();
        let mut peak = 0;
        wait_until("the trace is read", || {
            let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
            let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
            peak = line.and_then(|line| line.trim_end_matches("kB").trim().parse().ok()).unwrap_or(peak);
            child.try_wait().unwrap().is_some()
        });
        Ran::from(child.wait_with_output().unwrap()).exits(0).says(&format!("holds {rows} requests."));
        peak
    };
    let (short, long): (u64, u64) = (peak_kb(400), peak_kb(4000));
    assert!(long * 2 <= short * 3, "{short} kB, then {long} kB");
}

#[test]
fn a_mix_of_models_is_reported_apart() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    let run =
        sandbox.measure(&format!("sweep --url {} --mix base=3,lora=1 -n 40 --output-tokens 2", mock.url));
    let lora = mock.load().iter().filter(|request| request.body["model"] == "lora").count();
    let groups = &run["steps"][0]["by_model"];
    assert_eq!(
        (&groups[0]["requests"]["ok"], &groups[1]["name"], &groups[1]["requests"]["ok"]),
        (&json!(40 - lora), &json!("lora"), &json!(lora))
    );
}

#[test]
fn a_tokenizer_counts_where_the_server_does_not() {
    let mock = Mock::start(|request, wire| {
        wire.begin_stream();
        wire.chunk(&format!(
            "data: {}\n\n",
            json!({"choices": [{"delta": {"content": " the".repeat(request.output_tokens() as usize)}}]})
        ));
        wire.end_stream();
    });
    let sandbox = Sandbox::new();
    let by_words = json!({"pre_tokenizer": {"type": "Whitespace"}, "model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}});
    sandbox.write("tokenizer.json", by_words.to_string());
    let sweep = format!("sweep --url {} -n 2 --input-tokens 30 --output-tokens 9", mock.url);
    let counts = |run: Value| {
        ["input_tokens", "output_tokens", "output_token_source"].map(|key| run["steps"][0][key].clone())
    };
    assert_eq!(counts(sandbox.measure(&sweep)), [json!(null), json!(2), json!("chunks")]);
    assert_eq!(
        counts(sandbox.measure(&format!("{sweep} --tokenizer ."))),
        [json!(60), json!(18), json!("tokenizer")]
    );
}

#[test]
fn slos_decide_the_exit_code() {
    let mock = Mock::after_probes(|request, wire| {
        if request.number % 2 == 0 { wire.refuse(503, "full") } else { wire.answer(request) }
    });
    let sweep = |url: &str, slo: &str| Sandbox::new().run(&format!("sweep --url {url} -n 10 --slo '{slo}'"));
    sweep(&mock.url, "errors<60%").exits(0).says("requests within the SLOs 50.0%");
    sweep(&mock.url, "errors<1%").exits(1);
    sweep(&Mock::healthy().url, "ttft.p99<5min").exits(4).says("needs 100");
}

#[test]
fn search_saves_the_capacity() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    let run =
        sandbox.measure(&format!("search --url {} --slo 'e2e.p50<5min' --max 3 --output-tokens 2", mock.url));
    assert_eq!((&run["capacity"]["concurrency"], &run["capacity"]["rate_per_s"]), (&json!(3), &json!(null)));
    sandbox.run("report run").says("Capacity: at least 3 users");
    sandbox.run(&format!("search --url {}", mock.url)).exits(2).says("--slo");
}

#[test]
fn a_sweep_gives_a_vllm_result() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    sandbox.measure(&format!("sweep --url {} -c 2 -n 6 --input-tokens 20 --output-tokens 5", mock.url));
    let result: Value =
        serde_json::from_str(&sandbox.run("report run --format vllm").exits(0).stdout).unwrap();
    let keys = ["completed", "total_input_tokens", "total_output_tokens", "max_concurrency"];
    assert_eq!(keys.map(|key| result[key].as_u64().unwrap()), [6, 120, 30, 2]);
}

#[test]
fn selftest_needs_no_server() {
    let sandbox = Sandbox::new();
    let ran = sandbox.run("selftest --max-streams 1 --out run");
    // Which of the two depends on how busy this machine is.
    assert!(matches!(ran.code, Some(0 | 4)), "{}", ran.stderr);
    ran.says("TTFT error ms");
    assert_eq!(sandbox.json("run/run.json")["steps"][0]["output_tokens"], 200);
}
