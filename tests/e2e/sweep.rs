//! The main job: `sweep`, `run` and `report`.

use serde_json::json;

use crate::support::mock::Mock;
use crate::support::{Engine, Sandbox, finding_codes};

#[test]
fn the_bundled_engine_is_measured_and_the_folder_has_the_designed_shape() {
    let sandbox = Sandbox::new();
    let ran = sandbox.run(
        "sweep --model builtin:tiny -c 2,6 -n 12 --warmup 2 --input-tokens 60 --output-tokens 10 --out run",
    );
    ran.exits(0).says("TTFT").says("TPOT").says("ITL").says("E2E").says("tok/s").says("estimated duration");
    let run = sandbox.json("run/run.json");
    assert_eq!(
        (&run["format"], &run["complete"], &run["plan"]["model"]),
        (&json!(1), &json!(true), &json!("builtin:tiny"))
    );
    for (step, concurrency) in run["steps"].as_array().unwrap().iter().zip([2, 6]) {
        assert_eq!(
            (&step["concurrency"], &step["rate_per_s"], &step["mode"]),
            (&json!(concurrency), &json!(null), &json!("stream"))
        );
        assert_eq!(step["requests"], json!({"sent": 12, "ok": 12, "failed": 0, "cut_off": 0}));
        assert_eq!((&step["output_tokens"], &step["ttft_ms"]["count"]), (&json!(120), &json!(12)));
        assert!((650..=790).contains(&step["input_tokens"].as_u64().unwrap()), "{}", step["input_tokens"]);
    }
    let records = sandbox.lines("run/requests.jsonl");
    assert_eq!(
        (records.len(), records.iter().filter(|record| record["phase"] == "warm-up").count()),
        (28, 4)
    );
    assert_eq!(sandbox.run("report run").exits(0).stdout, ran.stdout);
    assert_eq!(sandbox.run("report run --format csv").exits(0).stdout.lines().count(), 3);
}

#[test]
fn every_form_of_url_works_in_both_modes() {
    let (sandbox, engine) = (Sandbox::new(), Engine::start("--model builtin:tiny"));
    for (route, api) in
        [("", "openai-chat"), ("/v1/", "openai-chat"), ("/v1/completions", "openai-completions")]
    {
        let run =
            sandbox.measure(&format!("sweep --url {}{route} -n 2 --output-tokens 5 --mode both", engine.url));
        assert_eq!(run["plan"]["targets"][0]["api"], api);
        assert_eq!(
            (&run["steps"][1]["output_tokens"], &run["steps"][1]["ttft_ms"]),
            (&json!(10), &json!(null))
        );
    }
    sandbox.run("report run").says("Streaming penalty at concurrency 1");
}

#[test]
fn a_scenario_file_runs_and_flags_override_it() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    let scenario = "\u{feff}requests = 3\r\noutput_tokens = 4\r\n[[steps]]\r\nlabel = 'a'\r\n[[steps]]\r\nrate = '6000/min'\r\n";
    sandbox.write("s.toml", scenario);
    let run = sandbox.measure(&format!("run s.toml --url {} --output-tokens 6", mock.url));
    assert_eq!((&run["steps"][0]["label"], &run["steps"][1]["rate_per_s"]), (&json!("a"), &json!(100.0)));
    assert_eq!(mock.load().iter().map(|request| request.output_tokens()).collect::<Vec<_>>(), [6; 6]);
    assert!(
        mock.load()
            .iter()
            .all(|request| request.body["temperature"] == 0.0 && request.body["ignore_eos"] == true)
    );
}

#[test]
fn a30_no_prompt_comes_twice_even_with_one_seed() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    for _ in 0..2 {
        let run = sandbox.measure(&format!(
            "sweep --url {} -c 1,2,4 -n 5 --warmup 2 --seed 7 --input-tokens 40",
            mock.url
        ));
        assert!(!finding_codes(&run).contains(&"prefix-cache-hit"));
    }
    let starts: std::collections::HashSet<String> =
        mock.load().iter().map(|request| request.words()[..6].concat()).collect();
    assert_eq!(starts.len(), 42);
    assert!(mock.load().iter().all(|request| request.words().len() == 40));
}

#[test]
fn a28_fifty_tiny_steps_end() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    let run = sandbox
        .measure(&format!("sweep --url {} -c 1,2,3,4,5 --repeats 10 -n 1 --output-tokens 1", mock.url));
    assert_eq!((run["steps"].as_array().unwrap().len(), mock.load().len()), (50, 50));
}

#[test]
fn wrong_usage_exits_2_and_names_the_cause() {
    let sandbox = Sandbox::new();
    for (line, cause) in [
        ("sweep --rate 120", "a rate needs its unit"),
        ("sweep --concurrency 0", "--concurrency"),
        ("sweep --input-tokens 400..100", "100..400"),
        ("sweep --url ftp://h", "not http or https"),
        ("sweep --serve 'server --port 80'", "{port}"),
        ("sweep --extra-body '[1]'", "not an object"),
        ("sweep --model ./missing", "missing"),
        ("sweep --model builtin:tiny --engine '--ctx 100' --input-tokens 5000", "context of 100 tokens"),
        ("sweep --model builtin:tiny --tokenizer ./none.json", "--tokenizer"),
        ("run smokey", "Did you mean smoke?"),
        ("report nowhere", "not a run folder"),
    ] {
        sandbox.run(line).exits(2).says(cause);
    }
    assert!(!sandbox.path("runs").exists());
}

#[test]
fn without_the_model_or_a_network_the_way_out_is_named() {
    let sandbox = Sandbox::new();
    let ran: crate::support::Ran = sandbox
        .command("sweep")
        .env("HF_HUB_CACHE", sandbox.path("cache"))
        .env("HF_HUB_OFFLINE", "1")
        .output()
        .unwrap()
        .into();
    ran.exits(3).says("--model builtin:tiny");
}

#[test]
fn a_wrong_guess_at_a_flag_gets_the_right_one() {
    for (line, meant) in [
        ("sweep --max-tokens 16", "'--output-tokens'"),
        ("sweep --no-stream", "'--mode'"),
        ("gate a b", "'--baseline'"),
        ("run --url h:1", "name a scenario"),
    ] {
        Sandbox::new().run(line).exits(2).says(meant);
    }
}

#[test]
fn completions_and_man_pages_know_every_command() {
    let sandbox = Sandbox::new();
    sandbox.run("completions zsh").exits(0).says("--allow-missing");
    sandbox.run("man --out pages").exits(0);
    assert_eq!(
        sandbox.run("man merge").exits(0).says("EXAMPLES .nf").stdout,
        sandbox.read("pages/llmbench-merge.1")
    );
    assert!(sandbox.read("pages/llmbench.1").contains("bisect"));
}

#[test]
fn a_dry_run_states_the_disk_that_the_run_then_takes() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    let line = format!("sweep --url {} -c 100 -n 400 --output-tokens 500 --mode both", mock.url);
    let plan = sandbox.run(&format!("{line} --dry-run")).exits(0).stdout.clone();
    let stated = plan.split_once("The run folder needs about ").unwrap().1.split_once(" MB.").unwrap().0;
    sandbox.run(&format!("{line} --out run")).exits(0);
    let files = std::fs::read_dir(sandbox.path("run")).unwrap();
    let taken: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    // The mock is faster than any model, so its timeline is shorter and its times have fewer digits.
    let ratio = stated.parse::<f64>().unwrap() * 1e6 / taken as f64;
    assert!((0.8..1.5).contains(&ratio), "{stated} MB were stated, and {taken} bytes taken");
}
