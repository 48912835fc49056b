//! Our kernels against candle, and candle against `transformers`.

use std::fs;

use kernels::Isa;
use serde::Deserialize;

use super::reference;
use super::support::{assert_close, cpu_device, fixture, load, logits_by_chunk};
use crate::model::Model;
use crate::text::{Detokenizer, Message};

#[derive(Deserialize)]
struct Recorded {
    message: String,
    message_tokens: Vec<u32>,
    text: String,
    text_tokens: Vec<u32>,
}

/// Each architecture, as safetensors and as GGUF.
fn fixtures() -> impl Iterator<Item = (String, Model, Recorded)> {
    ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"].into_iter().flat_map(|folder| {
        [folder.to_owned(), format!("{folder}/model.gguf")].map(|name| {
            let recorded =
                serde_json::from_slice(&fs::read(fixture(folder).join("recorded.json")).unwrap()).unwrap();
            (name.clone(), load(&fixture(&name)), recorded)
        })
    })
}

#[test]
fn the_reference_gives_the_logits_of_transformers() {
    for (name, model, recorded) in fixtures() {
        let path = fixture(name.trim_end_matches("/model.gguf")).join("logits.safetensors");
        let expected = candle_core::safetensors::load(path, &candle_core::Device::Cpu).unwrap()["logits"]
            .to_vec2()
            .unwrap();
        assert_close(
            &reference::logits(&model.weights.unwrap(), &recorded.message_tokens).unwrap(),
            &expected,
            1e-4,
            &name,
        );
    }
}

#[test]
fn the_kernels_give_the_references_logits_and_the_same_bits_in_any_chunks() {
    let tiny = ("tiny".to_owned(), Model::load("builtin:tiny", None).unwrap(), (100..140).collect());
    for (name, model, tokens) in
        fixtures().map(|(name, model, recorded)| (name, model, recorded.message_tokens)).chain([tiny])
    {
        let expected = reference::logits(model.weights.as_ref().unwrap(), &tokens).unwrap();
        for isa in Isa::available() {
            let mut device = cpu_device(&model, isa, 4);
            let one_by_one = logits_by_chunk(&mut device, &tokens, 1);
            // The logits spread over about ten. The f16 cache keeps three digits, and inputs rounded to bytes two.
            let tolerance = if name == "mistral/model.gguf" { 0.25 } else { 0.02 };
            assert_close(&one_by_one, &expected, tolerance, &format!("{name}, {isa}"));
            for chunk in [3, 17, tokens.len()] {
                let ends: Vec<_> =
                    one_by_one.chunks(chunk).filter_map(|chunk| chunk.last().cloned()).collect();
                assert_close(
                    &logits_by_chunk(&mut device, &tokens, chunk),
                    &ends,
                    0.0,
                    &format!("{name}, {isa}, {chunk}"),
                );
            }
        }
    }
}

#[test]
fn templates_and_tokenizers_give_the_tokens_of_transformers() {
    for (name, model, recorded) in fixtures() {
        let prompt =
            model.template.render(&[Message { role: "user".into(), content: recorded.message }]).unwrap();
        assert_eq!(model.tokenizer.encode(&prompt, false).unwrap(), recorded.message_tokens, "{name}");
        assert_eq!(model.tokenizer.encode(&recorded.text, true).unwrap(), recorded.text_tokens, "{name}");
        assert_eq!(model.end_tokens, [if name.starts_with("mistral") { 2 } else { 1 }], "{name}");
    }
}

#[test]
fn sentencepiece_answers_keep_their_first_space_and_their_bytes() {
    for name in ["mistral", "mistral/model.gguf"] {
        let (tokenizer, mut detokenizer) = (load(&fixture(name)).tokenizer, Detokenizer::default());
        let tokens = tokenizer.encode("the  tide🙂🙂\né", false).unwrap();
        let text: String = tokens.iter().map(|&token| detokenizer.push(&tokenizer, token, false)).collect();
        assert_eq!(text, " the  tide🙂🙂\né", "{name}");
    }
}

#[test]
fn detokenizing_never_splits_a_character() {
    let tokenizer = load(&fixture("qwen2")).tokenizer;
    let pieces = |tokens: &[u32]| -> Vec<String> {
        let mut detokenizer = Detokenizer::default();
        tokens
            .iter()
            .enumerate()
            .map(|(at, &token)| detokenizer.push(&tokenizer, token, at + 1 == tokens.len()))
            .collect()
    };
    let tokens = tokenizer.encode("é<|im_start|> tide🙂", false).unwrap();
    assert_eq!(pieces(&tokens), ["", "é", "", " tide", "", "", "", "🙂"]);
    assert_eq!(pieces(&tokens[..6]).concat(), "é tide\u{fffd}");
    let stray_bytes = pieces(&[tokens[1]; 40]);
    assert_eq!(stray_bytes.concat(), "\u{fffd}".repeat(40));
    assert!(!stray_bytes[..20].concat().is_empty(), "bytes that form no character are held without end");
}
