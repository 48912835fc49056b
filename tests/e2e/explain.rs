//! `explain`, on what a gateway and Prometheus recorded of incidents on the real vLLM and SGLang.

use std::io::Read;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::support::mock::Mock;
use crate::support::{Sandbox, finding_codes};

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/samples/incidents");
const SPEND_LOG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/guides/spend-log.jsonl.gz");
const RANGE: &str = "--from '2027-01-02 06:30' --to '2027-01-02 06:50'";

fn unpacked(path: &str) -> String {
    let mut text = String::new();
    flate2::read::GzDecoder::new(std::fs::File::open(path).unwrap()).read_to_string(&mut text).unwrap();
    text
}

fn spend_log() -> Vec<Value> {
    unpacked(SPEND_LOG).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn explained(sandbox: &Sandbox, sources: &str, code: i32) -> Value {
    serde_json::from_str(&sandbox.run(&format!("explain {sources} --format json")).exits(code).stdout)
        .unwrap()
}

fn metrics(name: &str) -> Value {
    serde_json::from_str(&unpacked(&format!("{SAMPLES}/{name}.prometheus.json.gz"))).unwrap()
}

fn prometheus(reply: Value) -> Mock {
    Mock::healthy().with_page("/api/v1/query", reply)
}

fn moment(row: &Value, name: &str) -> jiff::Timestamp {
    row[name].as_str().unwrap().parse().unwrap()
}

#[test]
fn each_incident_gets_its_cause_and_a_calm_log_none() {
    let sandbox = Sandbox::new();
    for (name, codes, words) in [
        ("calm", &[][..], "No stretch from"),
        ("lost-hits", &["traffic-shift"], "team agents's cache hit rate fell"),
        ("lower-limit", &["queueing"], "at most 4 requests at once"),
        ("slower-card", &["slower-server"], "times as long for the same work"),
        ("lost-replica", &["uneven-replicas"], "only 1 of 2 workers served, without pod-24"),
        ("slow-replica", &["uneven-replicas"], "pod-46 took"),
        ("smaller-cache", &["kv-pressure"], "the KV cache was full"),
    ] {
        let run = explained(&sandbox, &format!("{SAMPLES}/{name}.csv.gz"), 0);
        assert_eq!(finding_codes(&run), codes, "{}", run["answer"]);
        assert!(run["answer"].as_str().unwrap().contains(words), "{}", run["answer"]);
    }
}

#[test]
fn the_folder_opens_again_sizes_a_fleet_and_passes_no_gate() {
    let sandbox = Sandbox::new();
    let ran = sandbox.run(&format!("explain {SPEND_LOG} --out run"));
    ran.exits(0).says("because team search's prompts grew").says("workers in place of 1");
    assert_eq!(sandbox.run("report run").exits(0).stdout, ran.stdout);
    let run = sandbox.json("run/run.json");
    let windows = run["steps"][0]["windows"].as_array().unwrap();
    assert!(run["observed"] == true && windows.iter().any(|window| window["is_slow"] == true));
    assert!(sandbox.read("run/report.html").contains("the slow stretch"));
    sandbox.run("gate run --slo 'ttft.p90<1h'").exits(2).says("passes no gate");

    sandbox.run("predict run --rate 4/s --duration 2min --out again").exits(0);
    let (predicted, calm) = (&sandbox.json("again/run.json")["steps"][0], &run["calm"]);
    let ratio = predicted["tpot_ms"]["mean"].as_f64().unwrap() / calm["tpot_ms"]["mean"].as_f64().unwrap();
    assert!((0.9..1.1).contains(&ratio), "{ratio}");
}

/// The folder that this release saves.
#[test]
fn a_saved_observation_opens() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("report {SAMPLES}/format-1")).exits(0).says("team search's prompts grew");
    sandbox.run(&format!("predict {SAMPLES}/format-1 --concurrency 4")).exits(0).says("Predicted from");
}

#[test]
fn a_log_gives_the_same_answer_however_it_was_exported() {
    let (sandbox, rows) = (Sandbox::new(), spend_log());
    let answer = explained(&sandbox, SPEND_LOG, 0)["answer"].clone();
    let lines =
        |rows: &mut dyn Iterator<Item = Value>| rows.map(|row| row.to_string() + "\n").collect::<String>();
    let each = |change: &dyn Fn(&Value) -> Value| lines(&mut rows.iter().map(change));
    let cached =
        |row: &Value| row["metadata"]["usage_object"]["prompt_tokens_details"]["cached_tokens"].clone();
    let team = |row: &Value| row["metadata"]["user_api_key_team_alias"].clone();

    std::fs::create_dir(sandbox.path("parts")).unwrap();
    sandbox.write("parts/late.jsonl", lines(&mut rows[150..].iter().rev().cloned()));
    sandbox.write("parts/early.json", json!({"data": rows[..200], "total": 200}).to_string());
    let others = rows.iter().step_by(9).flat_map(|row| {
        let with = |changes: Value| {
            let mut row = row.clone();
            json_patch::merge(&mut row, &changes);
            row
        };
        [
            with(json!({"request_id": null, "status": "failure", "endTime": null, "prompt_tokens": 0})),
            with(json!({"request_id": null, "call_type": "aembedding", "completion_tokens": 0})),
            with(json!({"request_id": null, "cache_hit": "True", "endTime": row["startTime"]})),
            with(json!({"request_id": null, "model": "another", "api_base": "https://example.com", "prompt_tokens": 9})),
        ]
    });
    sandbox.write("mixed.jsonl", lines(&mut rows.iter().cloned().chain(others)));
    let table = rows.iter().zip([2, -5].into_iter().cycle()).map(|(row, hours)| {
        let zone = jiff::tz::offset(hours).to_time_zone();
        let times = ["startTime", "completionStartTime", "endTime"]
            .map(|name| moment(row, name).to_zoned(zone.clone()).strftime("%F %T%.3f%:z").to_string());
        let metadata = row["metadata"].to_string().replace('"', "\"\"");
        format!(
            "{},{},{},\"{metadata}\"\r\n",
            times.join(","),
            row["prompt_tokens"],
            row["completion_tokens"]
        )
    });
    sandbox.write(
        "zones.csv",
        format!(
            "\u{feff}startTime,completionStartTime,endTime,prompt_tokens,completion_tokens,metadata\r\n{}",
            table.format("")
        ),
    );
    sandbox.write("langfuse.jsonl", each(&|row| json!({
        "type": "GENERATION", "id": row["request_id"], "traceId": row["request_id"], "startTime": row["startTime"],
        "completionStartTime": row["completionStartTime"], "endTime": row["endTime"], "metadata": {"team": team(row)},
        "usageDetails": {
            "input": row["prompt_tokens"].as_u64().unwrap() - cached(row).as_u64().unwrap_or(0),
            "input_cached_tokens": cached(row), "output": row["completion_tokens"],
        },
    })));
    // The client's span has the team, and only the server's the first token.
    let spans = rows.iter().flat_map(|row| {
        let nanos = |name| moment(row, name).as_nanosecond().to_string();
        let ttft = moment(row, "completionStartTime").duration_since(moment(row, "startTime")).as_secs_f64();
        let span = |id: &str, more: Value| json!({
            "traceId": row["request_id"], "spanId": id, "startTimeUnixNano": nanos("startTime"), "endTimeUnixNano": nanos("endTime"),
            "attributes": [
                {"key": "gen_ai.usage.input_tokens", "value": {"intValue": row["prompt_tokens"].to_string()}},
                {"key": "gen_ai.usage.output_tokens", "value": {"intValue": row["completion_tokens"].to_string()}},
                {"key": "gen_ai.usage.cache_read.input_tokens", "value": {"intValue": cached(row).as_u64().unwrap_or(0)}},
                more,
            ],
        });
        [
            span("a", json!({"key": "team.name", "value": {"stringValue": team(row)}})),
            span("b", json!({"key": "gen_ai.latency.time_to_first_token", "value": {"doubleValue": ttft}})),
        ]
    });
    sandbox.write(
        "otel.json",
        json!({"resourceSpans": [{"scopeSpans": [{"spans": spans.collect_vec()}]}]}).to_string(),
    );
    let parquet = format!("{SAMPLES}/spend-log.parquet");
    for log in ["parts", "mixed.jsonl", "zones.csv", "langfuse.jsonl", "otel.json", &parquet] {
        assert_eq!(explained(&sandbox, log, 0)["answer"], answer, "{log}");
    }
}

#[test]
fn a_log_without_hits_does_not_take_lost_ones_for_a_slower_server() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "log.csv",
        unpacked(&format!("{SAMPLES}/lost-hits.csv.gz")).replacen("cached_tokens", "other", 1),
    );
    let run = explained(&sandbox, "log.csv", 4);
    assert_eq!(finding_codes(&run), ["unexplained"]);
    assert!(run["findings"][0]["advice"].as_str().unwrap().contains("`cached_tokens`"));
}

#[test]
fn lost_hits_are_not_taken_for_longer_prompts_where_no_team_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("log.csv", unpacked(&format!("{SAMPLES}/lost-hits.csv.gz")).replacen("team", "other", 1));
    assert_eq!(explained(&sandbox, "log.csv", 0)["findings"][0]["evidence"]["changed"], "hits");
}

#[test]
fn no_key_prompt_or_address_reaches_an_output() {
    let sandbox = Sandbox::new();
    for (column, value, shown) in [
        ("api_key", "sk-hushed0", "key #"),
        ("user", "hushed@example.com", "user #"),
        ("team", "<b>x", "team <b>x"),
    ] {
        let rows = spend_log().into_iter().map(|mut row| {
            let is_search = row["metadata"]["user_api_key_team_alias"] == "search";
            let names = ["team_id", "api_key", "end_user"].map(|name| (name.to_owned(), Value::Null));
            json_patch::merge(&mut row, &names.into_iter().collect());
            row["metadata"]["user_api_key_team_alias"] = Value::Null;
            (row[column], row["messages"]) =
                (json!(if is_search { value } else { "others" }), json!([{"content": "hushed words"}]));
            row["api_base"] = json!("http://me:hushed@10.0.0.1:8000/v1?key=hushed");
            row.to_string() + "\n"
        });
        sandbox.write("log.jsonl", rows.collect::<String>());
        let ran = sandbox.run(&format!("explain log.jsonl --out {column}"));
        let [run, server, page] =
            ["run.json", "server.json", "report.html"].map(|name| sandbox.read(&format!("{column}/{name}")));
        assert!(
            ![&ran.exits(0).says(shown).stdout, &ran.stderr, &run, &server, &page]
                .iter()
                .any(|text| text.contains("hushed"))
        );
        assert!(!page.contains("<b>x"));
    }
}

#[test]
fn prometheus_alone_names_the_cause_through_restarts_and_gaps() {
    let sandbox = Sandbox::new();
    for (name, code) in [("lower-limit", "queueing"), ("lost-replica", "uneven-replicas")] {
        let mut restarted = metrics(name);
        for series in restarted["data"]["result"].as_array_mut().unwrap() {
            let is_counter = ["_total", "_sum", "_count", "_bucket"]
                .iter()
                .any(|end| series["metric"]["__name__"].as_str().unwrap().ends_with(end));
            let points = series["values"].as_array_mut().unwrap();
            if is_counter && points.len() > 45 {
                let number = |point: &Value| point[1].as_str().unwrap().parse::<f64>().unwrap();
                let before = number(&points[10]);
                points[11..]
                    .iter_mut()
                    .for_each(|point| point[1] = json!((number(point) - before).to_string()));
                points.drain(14..18);
            }
        }
        let [whole, restarted] = [metrics(name), restarted]
            .map(|reply| explained(&sandbox, &format!("--prometheus {} {RANGE}", prometheus(reply).url), 0));
        assert_eq!([finding_codes(&whole), finding_codes(&restarted)], [[code]; 2]);
        let rates = [&whole, &restarted].map(|run| run["calm"]["sent_per_s"].as_f64().unwrap());
        assert!((rates[0] / rates[1] - 1.0).abs() < 0.05, "{rates:?}");
        let [low, high] = [0, 1].map(|end| whole["calm"]["ttft_p90_ms"][end].as_f64().unwrap());
        assert!(low < high && high < 1000.0, "{low} to {high}");
    }
}

#[test]
fn a_token_goes_to_prometheus_alone_and_no_request_to_a_model() {
    let (sandbox, server) = (Sandbox::new(), prometheus(metrics("lower-limit")));
    let ran = sandbox.run(&format!(
        "explain {SAMPLES}/lower-limit.csv.gz --prometheus {} --api-key hushed-token-123 --out run",
        server.url
    ));
    ran.exits(0).says("--max-num-seqs");
    assert!(
        server
            .heads()
            .iter()
            .all(|head| head.starts_with("get /api/v1/query?") && head.contains("bearer hushed-token-123"))
    );
    assert!(![ran.stdout, ran.stderr, sandbox.read("run/run.json")].concat().contains("hushed-token"));
}

#[test]
fn what_cannot_be_explained_gets_its_cause() {
    let (sandbox, calm) = (Sandbox::new(), unpacked(&format!("{SAMPLES}/calm.csv.gz")));
    for (from, to, cause) in [
        ("ttft_ms", "other", "the time of its first token"),
        ("latency_ms", "other", "has its end and its token counts"),
        ("start_time", "other", "line 2: it has no start time"),
        ("ttft_ms", "ttft", "call it `ttft_ms` or `ttft_s`"),
    ] {
        sandbox.write("log.csv", calm.replacen(from, to, 1));
        sandbox.run("explain log.csv").exits(2).says(cause);
    }
    sandbox.write("few.csv", calm.lines().take(9).join("\n"));
    sandbox.run("explain few.csv").exits(3).says("too few to tell");
    sandbox
        .run(&format!("explain {SPEND_LOG} --from 2020-01-01 --to 2020-01-02"))
        .exits(2)
        .says("the source runs from 2027-01-02");
    sandbox.run(&format!("explain {SPEND_LOG} --model other")).exits(2).says("its models are smollm2");

    let empty = prometheus(json!({"data": {"result": []}}));
    sandbox
        .run(&format!("explain --prometheus {} {RANGE}", empty.url))
        .exits(2)
        .says("has no series of vLLM");
    let empty = empty.with_page("/api/v1/series", json!({"data": [{"job": "chat"}]}));
    sandbox
        .run(&format!("explain --prometheus {} {RANGE} --selector job=caht", empty.url))
        .exits(2)
        .says("labels such as job=chat");
    let mut two = metrics("lower-limit");
    two["data"]["result"]
        .as_array_mut()
        .unwrap()
        .extend(metrics("lost-replica")["data"]["result"].as_array().unwrap().clone());
    sandbox
        .run(&format!("explain --prometheus {} {RANGE}", prometheus(two).url))
        .exits(2)
        .says("several servers (vllm, sglang)");
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    sandbox.run(&format!("explain --prometheus {closed} {RANGE}")).exits(3).says("cannot read Prometheus");
    sandbox.run(&format!("explain --url {closed} --duration 1s")).exits(3).says("cannot read");
    assert!(!sandbox.path("runs").exists());
}
