//! What a file may name, and how large it may grow.

use base64::Engine;
use serde_json::json;

use super::played::{PNG, lines, play, refusal, sample, saved};
use crate::load::workload::{Datasets, Order, PromptBuilder, ReadOptions, RowRules, conversations};

#[test]
fn a_row_names_media_only_in_its_own_folder_or_under_the_media_root() {
    let home = tempfile::tempdir().unwrap();
    let (set, private) = (home.path().join("set"), home.path().join("private"));
    for folder in [set.join("images"), private.clone()] {
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join("a.png"), base64::engine::general_purpose::STANDARD.decode(PNG).unwrap())
            .unwrap();
    }
    std::os::unix::fs::symlink(private.join("a.png"), set.join("link.png")).unwrap();
    std::os::unix::fs::symlink(&private, set.join("linked")).unwrap();
    let (file, absolute) = (set.join("rows.jsonl"), private.join("a.png").display().to_string());
    let rows = |name: &str| {
        let messages =
            json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": name}}]}]);
        let span = json!({"span_id": "a", "start_time": 0, "attributes": {"gen_ai.input.messages": messages, "gen_ai.usage.input_tokens": 9}});
        [json!({"text": "What?", "image": name}), json!({"messages": messages}), span]
    };
    let outside = [
        "../private/a.png",
        "images/../../private/a.png",
        "link.png",
        "linked/a.png",
        &absolute,
        &format!("file://{absolute}"),
    ];
    for row in outside.into_iter().flat_map(rows) {
        std::fs::write(&file, row.to_string()).unwrap();
        assert!(refusal(&file, Order::AsWritten).contains("--media-root"), "{row}");
        let played = play(&format!("--media-root {} --dataset", private.display()), &file);
        assert!(played.bodies[0].to_string().contains(PNG), "{row}");
    }
    std::fs::write(&file, lines(&rows("images/a.png")[..2])).unwrap();
    assert!(play("--dataset", &file).bodies.iter().all(|body| body.to_string().contains(PNG)));
}

/// Each has under 30 kB, and stands for 33 MiB to 2 GB.
#[test]
fn a_parquet_row_over_the_limit_is_refused_however_it_is_packed() {
    for (name, expected) in [
        ("large-text", "row 2: the row is over the limit of 32 MiB"),
        ("large-by-dictionary", "row 1: the row is over the limit of 32 MiB"),
        ("large-list", "row 1: the row is over the limit of 32 MiB"),
        ("large-page", "keep rows under 32 MiB"),
    ] {
        let message = refusal(&sample(&format!("parquet/{name}.parquet")), Order::AsWritten);
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn what_parallel_spans_wait_for_grows_with_their_number_and_not_its_square() {
    const WAVE: usize = 1000;
    let span = |number: usize| {
        let start = number / WAVE * 10;
        json!({"span_id": number, "start_time": start, "end_time": start + 5, "attributes": {"gen_ai.usage.input_tokens": 9}})
    };
    let file = saved(lines(&(0..2 * WAVE).map(span).collect::<Vec<_>>()));
    let (mut builder, mut step) = (PromptBuilder::default(), crate::data::plan::StepPlan::default());
    let options = ReadOptions::new(Order::AsWritten, 1);
    step.workload.dataset = Datasets::read(&mut builder.datasets, &file, options, &RowRules::default()).ok();
    let session = conversations(&step, builder).next().unwrap();
    let awaited: Vec<usize> =
        session.follow_ups.iter().map(|turn| turn.after.as_ref().unwrap().len()).collect();
    assert_eq!((awaited[WAVE - 2], awaited[WAVE - 1], awaited[2 * WAVE - 2]), (0, WAVE, 1));
    assert!(awaited.iter().sum::<usize>() < 100 * WAVE);
}
