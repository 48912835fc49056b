//! The engine against llama.cpp's programs and against `transformers`. `.ci/engine.sh` prepares the files and runs these.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use kernels::{Isa, Output, PAGE_CELLS};
use serde_json::Value;

use super::real_model::perplexity;
use super::support::{cpu_device, load};
use crate::device::{Device, Step};
use crate::text::{ChatTemplate, Message};

fn folder() -> PathBuf {
    env::var_os("LLMBENCH_TEST_PEERS").expect("set LLMBENCH_TEST_PEERS").into()
}

fn files_in(subfolder: &str) -> Vec<PathBuf> {
    let mut files: Vec<_> =
        fs::read_dir(folder().join(subfolder)).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    assert!(!files.is_empty());
    files
}

/// What one of llama.cpp's programs prints for a model and a file of text.
fn llamacpp(program: &str, model: &Path, text: &Path, flags: &str) -> String {
    let mut command = Command::new(folder().join("llama.cpp"));
    let output = command
        .arg(program)
        .arg("-m")
        .arg(model)
        .arg("-f")
        .arg(text)
        .args(flags.split(' '))
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{printed}");
    printed
}

#[test]
#[ignore = "needs llama.cpp: .ci/engine.sh"]
fn perplexity_is_within_one_percent_of_llamacpps_on_the_same_file() {
    const CONTEXT: usize = 256;
    let text = folder().join("prose.txt");
    // The later parts of a split file are found by the first.
    for path in files_in("models").iter().filter(|path| !path.to_string_lossy().contains("-00002-of-")) {
        let printed = llamacpp("llama-perplexity", path, &text, &format!("-c {CONTEXT} -b {CONTEXT}"));
        let theirs: f64 = printed.split("PPL = ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
        let model = load(path);
        let tokens = model.tokenizer.encode(fs::read_to_string(&text).unwrap().trim_end(), true).unwrap();
        let mut device = cpu_device(&model, Isa::detect(), CONTEXT / PAGE_CELLS);
        // llama.cpp scores the second half of each whole context.
        let scored = |chunk: &[u32]| {
            let outputs = (CONTEXT / 2..CONTEXT).map(Output::greedy).collect();
            let mut step = Step { tokens: chunk.to_vec(), outputs, ..Step::default() };
            step.layout.push(0..CONTEXT, 0..(CONTEXT / PAGE_CELLS) as u32);
            device.execute(&step).unwrap();
            let logits: Vec<_> = (0..CONTEXT / 2).map(|output| device.logits(output).to_vec()).collect();
            perplexity(&logits, &chunk[CONTEXT / 2..]).ln()
        };
        let ours =
            (tokens.chunks_exact(CONTEXT).map(scored).sum::<f64>() / (tokens.len() / CONTEXT) as f64).exp();
        println!(
            "{}: {ours:.3} against {theirs:.3} ({:+.2}%)",
            path.display(),
            100.0 * (ours / theirs - 1.0)
        );
        assert!((ours / theirs - 1.0).abs() < 0.01);
    }
}

#[test]
#[ignore = "needs llama.cpp: .ci/engine.sh"]
fn real_vocabularies_give_llamacpps_tokens() {
    let text = folder().join("text.txt");
    for path in files_in("vocabularies") {
        let printed = llamacpp("llama-tokenize", &path, &text, "--ids --no-escape --log-disable");
        let theirs: Vec<u32> = serde_json::from_str(printed.lines().next().unwrap()).unwrap();
        let ours = load(&path).tokenizer.encode(&fs::read_to_string(&text).unwrap(), true).unwrap();
        let same = ours.iter().zip(&theirs).take_while(|(ours, theirs)| ours == theirs).count();
        let around =
            |tokens: &[u32]| tokens.iter().skip(same.saturating_sub(3)).take(9).copied().collect::<Vec<_>>();
        assert!(
            ours == theirs,
            "{}, token {same}: {:?} for {:?}",
            path.display(),
            around(&ours),
            around(&theirs)
        );
        println!("{}: {same} tokens", path.display());
    }
}

#[test]
#[ignore = "needs transformers: .ci/engine.sh"]
fn real_templates_render_as_in_transformers() {
    let cases: Vec<Value> =
        serde_json::from_slice(&fs::read(folder().join("rendered.json")).unwrap()).unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let difference = |case: &Value| {
        let messages = case["messages"].as_array().unwrap().iter();
        let messages: Vec<_> = messages
            .map(|message| Message { role: text(&message["role"]), content: text(&message["content"]) })
            .collect();
        let ours = ChatTemplate::new(case["template"].as_str(), "<s>", "</s>").render(&messages);
        (ours.as_deref().ok() != case["prompt"].as_str())
            .then(|| format!("{}:\n{ours:?}\n{}", case["name"], case["prompt"]))
    };
    let differences: Vec<_> = cases.iter().filter_map(difference).collect();
    assert!(!cases.is_empty() && differences.is_empty(), "{}", differences.join("\n\n"));
    println!("{} renderings", cases.len());
}
