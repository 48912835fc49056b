//! Embeddings and rerank, against scripted servers on a simulated clock.

use serde_json::{Value, json};

use crate::analysis::stats::StepSummary;
use crate::app::session::Session;
use crate::load::transport::scripted::{Script, Scripted};

/// Two requests of two inputs of ten words, which must be in `field`.
async fn answered(flags: &str, field: &'static str, reply: Value) -> StepSummary {
    let server = Scripted::new(move |_, body| {
        let lengths: Vec<usize> = body[field]
            .as_array()
            .unwrap()
            .iter()
            .map(|text| text.as_str().unwrap().split_whitespace().count())
            .collect();
        assert_eq!((lengths, body.get("stream")), (vec![10, 10], None));
        Script::ok().raw(250, reply.to_string())
    });
    Session::simulate(&format!("--api {flags} -n 2 --batch 2 --input-tokens 10"), server)
        .await
        .steps
        .remove(0)
        .summary
}

#[tokio::test(start_paused = true)]
async fn each_shape_gives_inputs_and_tokens_a_second() {
    let ranked = json!([{"index": 1, "relevance_score": 0.5}, {"index": 0, "relevance_score": -2}]);
    let vectors = json!([{"index": 0, "embedding": [0.1, -2e-3]}, {"index": 1, "embedding": "AAAAAA=="}]);
    let counted = |index: u32| json!({"index": index, "score": 0.5, "meta_info": {"prompt_tokens": 10}});
    for (api, field, reply, tokens_per_s) in [
        ("openai-embeddings", "input", json!({"data": vectors, "usage": {"prompt_tokens": 20}}), Some(80.0)),
        (
            "ollama-embeddings",
            "input",
            json!({"embeddings": [[1], [2]], "prompt_eval_count": 20}),
            Some(80.0),
        ),
        ("tei-embeddings", "inputs", json!([[1], [2]]), None),
        ("rerank", "documents", json!({"results": ranked, "usage": {"total_tokens": 20}}), Some(80.0)),
        ("cohere-rerank", "documents", json!({"results": ranked, "meta": {}}), None),
        (
            "rerank",
            "documents",
            json!({"results": ranked, "meta": {"tokens": {"input_tokens": 20.0}}}),
            Some(80.0),
        ),
        ("rerank", "documents", json!({"results": ranked, "tokens": {"input_tokens": 20}}), Some(80.0)),
        (
            "rerank",
            "documents",
            json!({"results": ranked, "meta": {"tokens": null, "billed_units": null}}),
            None,
        ),
        (
            "rerank",
            "documents",
            json!({"results": ranked, "usage": {"prompt_tokens": 0, "total_tokens": 20}}),
            Some(80.0),
        ),
        ("rerank", "documents", json!([counted(1), counted(0)]), Some(80.0)),
        (r#"rerank --extra-body '{"top_n": 1}'"#, "documents", json!([counted(1)]), None),
        ("tei-rerank", "texts", json!([{"index": 1, "score": 0.5}, {"index": 0, "score": 0.1}]), None),
        (r#"rerank --extra-body '{"top_n": 1}'"#, "documents", json!({"results": [ranked[0]]}), None),
    ] {
        let summary = answered(api, field, reply).await;
        assert_eq!(
            (summary.work.inputs_per_s, summary.work.input_tokens_per_s),
            (Some(8.0), tokens_per_s),
            "{api}"
        );
        assert_eq!(
            (summary.latencies.e2e_ms.unwrap().max, summary.latencies.ttft_ms, summary.output_tokens),
            (250.0, None, None)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_fails_unless_each_input_got_its_result() {
    let item = |index: u32, embedding: Value| json!({"index": index, "embedding": embedding});
    for (data, cause) in [
        (vec![item(0, json!([1]))], "1 results came for 2 inputs"),
        (vec![], "0 results came for 2 inputs"),
        (vec![item(0, json!([1])), item(0, json!([1]))], "input 0 came twice"),
        (vec![item(0, json!([1])), item(2, json!([1]))], "the index 2"),
        (vec![item(0, json!([1])), item(1, json!([]))], "input 1 has no vector"),
        (vec![item(0, json!([1, null])), item(1, json!([1]))], "not a number"),
    ] {
        let summary = answered("openai-embeddings", "input", json!({"data": data})).await;
        assert_eq!(summary.requests.failed, 2, "{cause}");
        assert!(summary.error_samples["bad_response"].contains(cause), "{:?}", summary.error_samples);
    }
}
