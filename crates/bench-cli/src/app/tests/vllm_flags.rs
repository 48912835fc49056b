//! vLLM's flags, as `sweep` and `run` take them.

use clap::{Args, FromArgMatches};

use crate::app::cli::{Flags, Scenario, run_spec};
use crate::app::planner::DraftPlan;

fn parse(flags: &str) -> Flags {
    let command = Flags::augment_args(clap::Command::new("sweep").no_binary_name(true));
    Flags::from_arg_matches(&command.get_matches_from(flags.split(' '))).unwrap()
}

fn plan(flags: &str) -> DraftPlan {
    DraftPlan::new(run_spec(&[parse(flags).settings().unwrap()]).unwrap()).unwrap()
}

#[test]
fn over_a_scenario_they_act_as_ours_do() {
    let over_chat = |flags| {
        DraftPlan::new(run_spec(&Scenario::load("chat").unwrap().settings(&parse(flags)).unwrap()).unwrap())
            .unwrap()
    };
    let (theirs, ours) = (over_chat("--base-url h:1 --num-prompts 90"), over_chat("--url h:1 -n 90"));
    assert_eq!(theirs.steps, ours.steps);
    assert!(theirs.targets == ours.targets);
}

#[test]
fn vllms_command_lines_make_the_same_plans_as_ours() {
    for (theirs, ours) in [
        (
            "--backend openai-chat --base-url http://h:1 --endpoint /v1/chat/completions --max-concurrency 8 --request-rate inf \
             --num-prompts 40 --dataset-name random --random-input-len 64 --random-output-len 9 --ignore-eos",
            "--api openai-chat --url h:1/v1/chat/completions -c 8 -n 40 --input-tokens 64 --output-tokens 9",
        ),
        (
            "--backend vllm --port 9 --request-rate 2.5 --max-concurrency 4 --dataset-name random --random-range-ratio 0.5 --random-prefix-len 10",
            "--api openai-completions --url 127.0.0.1:9 --rate 2.5/s --max-concurrency 4 --input-tokens 522..1546 \
             --output-tokens 64..192 --shared-prefix 10",
        ),
        ("--base-url h:1 --num-prompts 50", "--url h:1 -c 50 -n 50"),
    ] {
        let (theirs, expected) = (plan(theirs), DraftPlan::from_line(ours));
        assert_eq!(theirs.steps, expected.steps);
        assert!(theirs.targets == expected.targets, "{ours}");
    }
}
