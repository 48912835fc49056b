use clap::Parser;

use super::{BenchServeFlags, normalize};
use crate::app::planner::DraftPlan;

#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true, allow_negative_numbers = true)]
struct Line {
    #[command(flatten)]
    flags: BenchServeFlags,
}

fn parse(line: &str) -> Result<BenchServeFlags, String> {
    let words = normalize(shlex::split(line).unwrap().into_iter().map(Into::into));
    let line = Line::try_parse_from(words.map_err(|failure| failure.message)?);
    line.map(|line| line.flags).map_err(|error| error.to_string())
}

fn plan(line: &str) -> Result<DraftPlan, String> {
    let flags = parse(line)?;
    flags.result_options().and_then(|_| DraftPlan::new(flags.run_spec()?)).map_err(|failure| failure.message)
}

#[test]
fn a_line_makes_the_plan_of_the_same_sweep() {
    const LOCAL: &str = "--url 127.0.0.1:8000/v1/completions --api openai-completions --temperature server";
    const LENGTHS: &str = "--input-tokens 1024 --output-tokens 128";
    for (theirs, ours) in [
        ("", format!("{LOCAL} {LENGTHS} -c 1000 -n 1000")),
        (
            "--model m --dataset_name random --random-input 8000 --random-output=1000 --request-rate 10000 \
             --num-prompt 16 --ignore-eos --trust-remote-code",
            format!("{LOCAL} --model m --input-tokens 8000 --output-tokens 1000 --rate 10000/s -n 16"),
        ),
        (
            "--max-concurrency 4 --max-concurrency 8 --num-warmups 2 --seed 3 --label a",
            format!("{LOCAL} {LENGTHS} -c 8 -n 1000 --warmup 2 --seed 3 --label a"),
        ),
        (
            "--request-rate 2.5 --burstiness 0.5 --max-concurrency 4 --lora-modules a b",
            format!("{LOCAL} {LENGTHS} --rate 2.5/s --burstiness 0.5 --max-concurrency 4 -n 1000 --mix a,b"),
        ),
        (
            r#"--input-len 101 --random-prefix-len 10 --random-range-ratio '{"input": 0.5, "output": 0}' --num-prompts 5"#,
            format!("{LOCAL} --input-tokens 60..162 --output-tokens 128 --shared-prefix 10 -c 5 -n 5"),
        ),
        (
            r#"--backend openai-chat --host ::1 --port 9 --temperature 0.7 --top-p 0.9 --top-k -1 --logprobs 2
               --extra-body '{"top_p": 0.5}' --header a=1 b=x:y --num-prompts 5"#,
            format!(
                r#"--url [::1]:9/v1/chat/completions --api openai-chat --temperature 0.7 {LENGTHS} -c 5 -n 5
                   --extra-body '{{"top_p": 0.5, "top_k": -1}}' -H 'a: 1' -H 'b: x:y'"#
            ),
        ),
        (
            "--extra-body.a.b_c true --extra_body.stop+ x,y --extra-body.name=n --num-prompts 5",
            format!(
                r#"{LOCAL} {LENGTHS} -c 5 -n 5 --extra-body '{{"a": {{"b_c": true}}, "stop": ["x", "y"], "name": "n"}}'"#
            ),
        ),
    ] {
        let (plan, mut expected) =
            (plan(theirs).unwrap(), DraftPlan::from_line(&format!("{ours} --timeout 6h --wait 0s")));
        assert_eq!(plan.steps, expected.steps, "{theirs}");
        expected.targets[0].dialect.like_vllm_client = true;
        assert!(plan.targets == expected.targets, "{theirs}");
    }
}

#[test]
fn our_own_flags_take_no_prefix_from_vllms() {
    let flags = parse("--ap --ou 7 --out run").unwrap();
    assert!(flags.result.append_result && flags.dataset.output_len.is_some() && flags.own.out.is_some());
}

#[test]
fn what_cannot_be_done_is_refused_by_name() {
    for (line, expected) in [
        ("--dataset-name hf --dataset-path org/set --hf-split train", "--dataset-name hf is not supported"),
        ("--dataset-name random-mm --random-mm-limit-mm-per-prompt.image 1", "random-mm is not supported"),
        ("--backend openai-embeddings", "--backend openai-embeddings is not supported"),
        ("--dataset-name hf --profile", "\n--profile is not supported"),
        ("--plot-t", "--plot-timeline is not supported"),
        ("--probe-request-rate 1", "--probe-request-rate is not supported"),
        ("--lora-modules a b --lora-assignment round-robin", "round-robin is not supported"),
        ("--num 5", "--num is ambiguous; it could be --num-prompts, --num-warmups"),
        ("--endpoint /v1/chat/completions", "needs --backend openai-chat"),
        ("--endpoint /generate", "must end in /completions"),
        ("--dataset-path rows.json", "--dataset-name random reads no file"),
        ("--dataset-name sonnet", "needs --dataset-path"),
        (
            "--dataset-name prefix_repetition --num-prompts 9",
            "fewer than --prefix-repetition-num-prefixes 10",
        ),
        ("--num-prompts 0", "at least 1"),
        ("--num-prompts 2000000", "give --max-concurrency"),
        ("--self-timed", "need --dataset-name timed_trace"),
        ("--ramp-up-strategy linear --ramp-up-end-rps 2", "--ramp-up-start-rps"),
        ("--ramp-up-strategy linear --ramp-up-start-rps 3 --ramp-up-end-rps 2", "is above"),
        (
            "--ramp-up-strategy linear --ramp-up-start-rps 1 --ramp-up-end-rps 2 --request-rate 1",
            "leave --request-rate out",
        ),
        ("--request-rate nan", "--request-rate"),
        ("--random-range-ratio 1", "below 1"),
        ("--goodput itl:5", "such as ttft:500"),
        ("--metric-percentiles 101", "from 0 to 100"),
        ("--metadata tp", "KEY=VALUE"),
        ("--extra-body [1]", "is not an object"),
    ] {
        let message = plan(line).err().unwrap_or_default();
        assert!(message.contains(expected), "{line}: {message}");
    }
}

#[test]
fn the_result_file_has_vllms_name() {
    for (line, expected) in [
        ("", "openai-infqps-m-D.json"),
        ("--request-rate 10 --max-concurrency 4 --label x", "x-10.0qps-concurrency4-m-D.json"),
        (
            "--ramp-up-strategy linear --ramp-up-start-rps 1 --ramp-up-end-rps 9",
            "openai-ramp-up-linear-1qps-9qps-m-D.json",
        ),
    ] {
        assert_eq!(parse(line).unwrap().default_file_name("../org/m", "D"), expected);
    }
}
