//! SmolLM2-135M-Instruct itself. These tests run on request and read its files from the environment.

use std::path::PathBuf;
use std::{env, fs};

use kernels::{Isa, PAGE_CELLS};
use serde_json::json;

use super::client::{Reply, Served};
use super::reference;
use super::support::{cpu_device, fixture, load, logits_by_chunk};

/// The safetensors folder and the Q8_0 file.
fn files() -> [PathBuf; 2] {
    ["LLMBENCH_TEST_MODEL", "LLMBENCH_TEST_GGUF"]
        .map(|name| env::var_os(name).unwrap_or_else(|| panic!("set {name}")).into())
}

#[test]
#[ignore = "needs LLMBENCH_TEST_MODEL and LLMBENCH_TEST_GGUF"]
fn the_capital_of_france_is_paris_alone_and_in_a_batch() {
    for path in files() {
        let engine = Served::start("--slots 4 --no-prefix-reuse", Some(&path));
        let ask = |country: &str| {
            let messages = json!([{"role": "user", "content": format!("What is the capital of {country}?")}]);
            engine.send(
                "POST",
                "/v1/chat/completions",
                json!({"messages": messages, "temperature": 0, "max_tokens": 24}),
            )
        };
        let text = |connection| {
            Reply::read(connection).json()["choices"][0]["message"]["content"].as_str().unwrap().to_owned()
        };
        let alone = text(ask("France"));
        assert!(alone.contains("Paris"), "{alone}");
        let batch = ["Spain", "France", "Japan", "Italy", "Peru", "France"].map(ask).map(text);
        assert_eq!([&batch[1], &batch[5]], [&alone; 2]);
        assert!(batch[2].contains("Tokyo"), "{}", batch[2]);
    }
}

pub fn perplexity(logits: &[Vec<f32>], tokens: &[u32]) -> f64 {
    let surprise = |(logits, &next): (&Vec<f32>, &u32)| {
        logits.iter().map(|&logit| f64::from(logit - logits[next as usize]).exp()).sum::<f64>().ln()
    };
    (logits.iter().zip(&tokens[1..]).map(surprise).sum::<f64>() / (tokens.len() - 1) as f64).exp()
}

#[test]
#[ignore = "needs LLMBENCH_TEST_MODEL and LLMBENCH_TEST_GGUF"]
fn perplexity_is_within_one_percent_of_the_f32_reference() {
    let (text, [folder, gguf]) = (fs::read_to_string(fixture("prose.txt")).unwrap(), files());
    let original = load(&folder);
    let tokens = original.tokenizer.encode(&text, true).unwrap();
    let expected =
        perplexity(&reference::logits(original.weights.as_ref().unwrap(), &tokens).unwrap(), &tokens);
    println!("f32 reference: {expected:.4} over {} tokens", tokens.len());
    for (name, model) in [("safetensors", original), ("GGUF", load(&gguf))] {
        assert_eq!(model.tokenizer.encode(&text, true).unwrap(), tokens);
        let mut device = cpu_device(&model, Isa::detect(), tokens.len().div_ceil(PAGE_CELLS));
        let actual = perplexity(&logits_by_chunk(&mut device, &tokens, 1), &tokens);
        println!("{name}: {actual:.4} ({:+.3}%)", 100.0 * (actual / expected - 1.0));
        assert!((actual / expected - 1.0).abs() < 0.01);
    }
}
