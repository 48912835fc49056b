//! What a program that calls llmbench relies on: JSON, its schema, quiet, and flags that mean something.

use serde_json::{Value, json};

use crate::support::schema::assert_fits;
use crate::support::{Engine, Ran, Sandbox};

const FAST: &str = "--model builtin:simulated --sim-step-ms 1";
const SMALL: &str = "--input-tokens 20..200 --output-tokens 8";

/// Fails unless standard output is one JSON document.
#[track_caller]
fn printed(ran: &Ran) -> Value {
    serde_json::from_str(&ran.stdout)
        .unwrap_or_else(|error| panic!("{error} in {}\n{}", ran.stdout, ran.stderr))
}

#[test]
fn every_command_fails_as_json_and_quotes_no_secret() {
    let sandbox = Sandbox::new();
    let help = sandbox.run("--help").stdout;
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands: Vec<&str> = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next()).collect();
    assert!(commands.len() > 15);
    for command in commands.into_iter().filter(|name| !["", "help"].contains(name)) {
        let command = command.replace("bench", "bench serve");
        let ran =
            sandbox.run(&format!("{command} --format json --no-such-flag --api-key sk-0123456789abcdef"));
        let error = &printed(ran.exits(2))["error"];
        assert!(
            error["exit_code"] == 2 && error["message"].as_str().unwrap().contains("--no-such-flag"),
            "{error}"
        );
        assert!(!ran.stdout.contains("0123456789"));
    }
    let ran = sandbox.run("sweep --model builtin:simulated --engine '--error-rate 1' -n 2 --format=JSON");
    assert_eq!(printed(ran.exits(3))["error"]["exit_code"], 3);
}

#[test]
fn an_answer_is_the_saved_run_and_nothing_else() {
    let (engine, sandbox) = (Engine::start(FAST), Sandbox::new());
    let url = &engine.url;
    for (line, out) in [
        (format!("sweep --url {url} {SMALL} -c 1,4"), "sweep"),
        (format!("sweep --url {url} --scenario smoke -c 1 -n 2"), "scenario"),
        (format!("bench serve --base-url {url} --num-prompts 2 --random-output-len 4"), "bench"),
        (format!("search --url {url} {SMALL} --max 2 --slo 'e2e.p50<1min'"), "search"),
        (format!("ab --baseline {url} --candidate {url} {SMALL} -n 2 --max-repeats 2"), "ab"),
        ("predict sweep -c 2".into(), "predict"),
    ] {
        let ran = sandbox.run(&format!("{line} --out {out} --format json --quiet"));
        let run = printed(&ran);
        assert_eq!(run, sandbox.json(&format!("{out}/run.json")), "{line}");
        assert!(run["answer"].as_str().unwrap().ends_with('.'), "{line}");
        assert!(ran.stderr.lines().all(|line| line.starts_with("warning:")), "{line}: {}", ran.stderr);
        assert_fits("", &run);
        sandbox.lines(&format!("{out}/requests.jsonl")).iter().for_each(|line| assert_fits("record", line));
        sandbox.lines(&format!("{out}/timeline.jsonl")).iter().for_each(|line| assert_fits("entry", line));
        assert_eq!(
            printed(sandbox.run(&format!("{line} --dry-run --format json")).exits(0))["dry_run"],
            true
        );
    }
    for (line, kind) in [
        ("compare sweep sweep", "comparison"),
        ("compare sweep sweep sweep", "ranking"),
        ("history sweep", "history"),
    ] {
        let figures = printed(sandbox.run(&format!("{line} --format json")).exits(0));
        assert_fits(kind, &figures);
        assert!(figures["answer"].is_string(), "{line}");
    }
    for (line, key) in [
        ("run", "scenarios"),
        ("report sweep --charts charts", "files"),
        ("man sweep", "page"),
        ("completions bash", "script"),
    ] {
        assert!(!printed(sandbox.run(&format!("{line} --format json")).exits(0))[key].is_null(), "{line}");
    }

    let run = sandbox.json("predict/run.json");
    let marks = [&run, &run["steps"][0], &sandbox.lines("predict/requests.jsonl")[0]]
        .map(|part| part["predicted"].clone());
    assert_eq!(marks, [true; 3]);
    assert!(
        sandbox
            .run("report predict --format requests-csv")
            .stdout
            .lines()
            .skip(1)
            .all(|row| row.ends_with(",1"))
    );
    sandbox.run("report predict --format vllm > predicted.json").exits(0);
    sandbox.run("compare predicted.json predicted.json").exits(2).says("was not measured");
}

#[test]
fn the_manuals_schema_is_the_one_that_is_printed() {
    let saved: Value = serde_json::from_str(include_str!("../../docs/run.schema.json")).unwrap();
    assert!(printed(&Sandbox::new().run("schema")) == saved, "run: llmbench schema > docs/run.schema.json");
}

#[test]
fn a_flag_that_would_do_nothing_is_refused_and_not_offered() {
    let sandbox = Sandbox::new();
    for (command, flag, value) in
        [("search", "--max-regression", "5%"), ("diagnose", "--price", "3/h"), ("predict", "--shard", "0/2")]
    {
        sandbox
            .run(&format!("{command} {flag} {value}"))
            .exits(2)
            .says(&format!("{command} takes no {flag}, since"));
        assert!(!sandbox.run(&format!("{command} --help")).stdout.contains(&format!("{flag} <")));
    }
    sandbox.write("shared.toml", "price = '3/h'\nconcurrency = 2");
    sandbox.run("diagnose --scenario shared.toml --dry-run").exits(0);
}

#[test]
fn vllms_results_are_reported_and_compared() {
    let sandbox = Sandbox::new();
    let result = |ttft_ms: f64| {
        json!({"date": "20260314-120000", "model_id": "m", "num_prompts": 41, "request_rate": "inf", "max_concurrency": 4,
            "duration": 10.0, "completed": 40, "total_input_tokens": 4000, "total_output_tokens": 2000, "mean_ttft_ms": ttft_ms,
            "median_ttft_ms": ttft_ms, "p99_ttft_ms": 300.0, "mean_tpot_ms": 18.0, "median_tpot_ms": 17.0})
    };
    sandbox.write("old.json", [100.0, 101.0, 99.0].map(|ms| result(ms).to_string()).join("\n"));
    sandbox.write("new.json", [200.0, 202.0, 198.0].map(|ms| result(ms).to_string()).join("\n"));
    let run = printed(sandbox.run("report old.json --format json").exits(0));
    assert_fits("", &run);
    let step = &run["steps"][2];
    assert_eq!(
        json!([
            step["repeat"],
            step["requests"]["failed"],
            step["output_tokens_per_s"],
            step["ttft_ms"]["p99"],
            step["ttft_ms"]["p90"]
        ]),
        json!([2, 1, 200.0, 300.0, null])
    );
    for format in ["table", "html", "markdown", "csv"] {
        assert!(
            !sandbox.run(&format!("report old.json --format {format}")).exits(0).stdout.contains("NaN"),
            "{format}"
        );
    }
    sandbox.run("report old.json --format requests-csv").exits(2).says("--save-detailed");
    let check = &printed(sandbox.run("compare old.json new.json --format json").exits(0))["checks"][0];
    assert!(
        check["metric"] == "ttft.p50" && (check["change"].as_f64().unwrap() - 2.0).abs() < 1e-9,
        "{check}"
    );

    let engine = Engine::start(FAST);
    let own = sandbox.measure(&format!(
        "bench serve --base-url {} --num-prompts 8 --max-concurrency 2 --random-input-len 30 --random-output-len 9 \
         --save-result --save-detailed --result-filename detailed.json",
        engine.url
    ));
    let read = printed(sandbox.run("report detailed.json --format json").exits(0));
    let (own, read) = (&own["steps"][0], &read["steps"][0]);
    assert_eq!([&read["requests"], &read["output_tokens"]], [&own["requests"], &own["output_tokens"]]);
    assert!(
        (read["ttft_ms"]["mean"].as_f64().unwrap() - own["service_ttft_ms"]["mean"].as_f64().unwrap()).abs()
            < 0.01
    );
}

#[test]
fn a_rate_of_sessions_is_told_from_one_of_requests_and_a_tie_goes_to_the_smaller_cache() {
    const VLLM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/samples/vllm-filling-its-batch");
    let load = "--rate 0.5/s --duration 20s --turns 4 --input-tokens 100 --output-tokens 10 --set kv_tokens=900000,300000";
    let run = printed(Sandbox::new().run(&format!("predict {VLLM} {load} --format json")).exits(0));
    let answer = run["answer"].as_str().unwrap();
    assert!(
        answer.contains("Fastest: kv_tokens=300000") && answer.contains("which gains nothing"),
        "{answer}"
    );
    assert!(
        answer.contains("A rate counts sessions") && answer.contains("is 2.00 requests a second"),
        "{answer}"
    );
    assert_eq!([&run["steps"][0]["rank"], &run["steps"][1]["rank"]], [2, 1]);
}
