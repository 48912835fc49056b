use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use crate::data::api::Api;
use crate::data::exit::Result;
use crate::data::plan::TargetPlan;
use crate::data::record::{Fault, Reuse};
use crate::load::clock::Clock;
use crate::load::preflight::Needs;
use crate::load::protocol::testing::{capture, events};
use crate::load::target::TargetSpec;
use crate::load::transport::{Connection, Request, Transport};

/// Answers each of its routes always alike, and any other with 404.
#[derive(Clone, Default)]
struct Pages {
    pages: Vec<(String, u16, String)>,
    unread: Option<String>,
}

impl Pages {
    fn recorded(names: &[&str]) -> Self {
        let pages = names.iter().map(|name| capture(name)).map(|it| (it.route, it.status, it.body));
        Self { pages: pages.collect(), unread: None }
    }

    fn with(mut self, route: &str, body: impl Into<String>) -> Self {
        self.pages.push((route.into(), 200, body.into()));
        self
    }

    async fn connect(self, flags: &str) -> Result<TargetPlan> {
        let needs = Needs { streaming: true, longest_prompt: 100, conversations: false };
        Ok(TargetSpec::connect_for_test(&format!("--url h {flags}"), self, needs, Clock::simulated())
            .await?
            .plan)
    }

    async fn found(self, flags: &str) -> (Api, String, Option<u32>) {
        let plan = self.connect(flags).await.unwrap();
        (plan.api, plan.model, plan.context_tokens)
    }
}

impl Transport for Pages {
    fn connection(&self) -> Box<dyn Connection> {
        Box::new(self.clone())
    }
}

impl Connection for Pages {
    fn open(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    fn send<'a>(&'a mut self, request: &'a Request) -> BoxFuture<'a, Result<u16, Fault>> {
        let page = self.pages.iter().find(|(route, ..)| *route == request.route);
        self.unread = page.map(|(.., body)| body.clone());
        Box::pin(std::future::ready(Ok(page.map_or(404, |(_, status, _)| *status))))
    }

    fn poll_read(&mut self, _: &mut Context<'_>) -> Poll<Option<Result<Bytes, Fault>>> {
        Poll::Ready(self.unread.take().map(|body| Ok(body.into())))
    }

    fn close(&mut self) {}

    fn reuse(&self) -> Reuse {
        Reuse::Ready
    }
}

const GGUF: &str = "smollm2-135m-instruct-q8_0.gguf";

fn tgi() -> Pages {
    Pages::default().with("/generate_stream", events(&[r#"{"token":{"text":"a"},"generated_text":"a"}"#]))
}

fn sglang() -> Pages {
    Pages::default().with("/generate", events(&[r#"{"text":"a"}"#, "[DONE]"]))
}

#[tokio::test(start_paused = true)]
async fn openai_chat_is_preferred_and_a_named_api_is_obeyed() {
    let server = Pages::recorded(&[
        "llama.cpp/models",
        "llama.cpp/props",
        "llama.cpp/chat_stream",
        "llama.cpp/native_completion_stream",
    ]);
    assert_eq!(server.clone().found("").await, (Api::OpenaiChat, GGUF.into(), Some(512)));
    assert_eq!(server.clone().found("--api llamacpp").await, (Api::Llamacpp, GGUF.into(), Some(512)));
    assert!(server.connect("--api ollama").await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_server_is_known_by_its_own_pages() {
    let llamacpp = Pages::recorded(&["llama.cpp/props", "llama.cpp/native_completion_stream"]);
    assert_eq!(llamacpp.found("").await, (Api::Llamacpp, GGUF.into(), Some(512)));
    let ollama = Pages::recorded(&["ollama/api_tags", "ollama/api_ps", "ollama/api_chat_stream"]);
    assert_eq!(ollama.found("--model smollm2").await, (Api::Ollama, "smollm2:latest".into(), Some(2048)));
    let tgi = tgi().with("/info", r#"{"model_id":"t","max_total_tokens":4096}"#);
    assert_eq!(tgi.found("").await, (Api::Tgi, "t".into(), Some(4096)));
    let sglang = sglang().with("/get_model_info", r#"{"model_path":"s"}"#);
    let plan =
        sglang.with("/server_info", r#"{"incremental_streaming_output":true}"#).connect("").await.unwrap();
    assert_eq!((plan.api, &*plan.model, plan.dialect.cumulative), (Api::Sglang, "s", Some(false)));
}

#[tokio::test(start_paused = true)]
async fn a_server_without_such_pages_is_known_by_the_route_that_answers() {
    for (server, flags, api) in [
        (Pages::recorded(&["llama.cpp/models", "llama.cpp/responses_stream"]), "", Api::OpenaiResponses),
        (Pages::recorded(&["llama.cpp/messages_stream"]), "--model m", Api::Anthropic),
        (Pages::recorded(&["ollama/api_chat_stream"]), "--model m", Api::Ollama),
        (Pages::recorded(&["triton/stream_ok"]), "--model ensemble", Api::Triton),
        (Pages::recorded(&["llama.cpp/native_completion_stream"]), "", Api::Llamacpp),
        (tgi(), "", Api::Tgi),
        (sglang(), "", Api::Sglang),
    ] {
        assert_eq!(server.found(flags).await.0, api);
    }
    assert!(Pages::default().connect("").await.unwrap_err().message.contains("lists no model"));
}

#[tokio::test(start_paused = true)]
async fn a_wrong_model_is_not_hidden_by_an_api_that_ignores_it() {
    let server = Pages::recorded(&[
        "vllm/v1_models",
        "vllm/v1_chat_unknown_model",
        "llama.cpp/native_completion_stream",
    ]);
    assert!(server.connect("--model typo").await.unwrap_err().message.ends_with("It serves: smollm2"));
}

#[tokio::test(start_paused = true)]
async fn tritons_model_that_takes_text_is_chosen_and_another_is_refused() {
    let server = Pages::recorded(&["triton/server_metadata"])
        .with("/v2/repository/index", r#"[{"name":"preprocessing"},{"name":"llm"}]"#)
        .with("/v2/models/preprocessing/config", r#"{"input":[{"name":"QUERY","data_type":"TYPE_STRING"}]}"#)
        .with("/v2/models/llm/config", capture("triton/model_config").body)
        .with("/v2/models/llm/generate_stream", capture("triton/stream_ok").body);
    let plan = server.clone().connect("").await.unwrap();
    assert_eq!((plan.api, &*plan.model), (Api::Triton, "llm"));
    let model = plan.dialect.triton.unwrap();
    assert!(model.batched && model.decoupled && model.input("min_tokens").is_none());
    assert_eq!(model.input("stop_words").unwrap().datatype, "BYTES");
    let refusal = server.connect("--model preprocessing").await.unwrap_err().message;
    assert!(refusal.contains("takes QUERY and no text_input"), "{refusal}");
}

#[tokio::test(start_paused = true)]
async fn a_models_metadata_stands_in_for_its_configuration() {
    let metadata = r#"{"inputs":[{"name":"text_input","datatype":"BYTES","shape":[1]}]}"#;
    let server = Pages::recorded(&["triton/stream_ok"]).with("/v2/models/ensemble", metadata);
    let model = server.connect("--api triton --model ensemble").await.unwrap().dialect.triton.unwrap();
    assert_eq!((model.inputs.len(), model.batched), (1, false));
}

#[tokio::test(start_paused = true)]
async fn tritons_llm_api_model_repeats_its_text() {
    let config =
        r#"{"input":[{"name":"text_input"},{"name":"streaming"},{"name":"sampling_param_max_tokens"}]}"#;
    let server = Pages::recorded(&["triton/server_metadata"])
        .with("/v2/repository/index", r#"[{"name":"tensorrt_llm"}]"#)
        .with("/v2/models/tensorrt_llm/config", config)
        .with("/v2/models/tensorrt_llm/generate_stream", capture("triton/stream_ok").body);
    assert_eq!(server.connect("").await.unwrap().dialect.cumulative, Some(true));
}

#[tokio::test(start_paused = true)]
async fn a_base_url_needs_no_v1() {
    let bare = Pages::default().with("/chat/completions", capture("llama.cpp/chat_stream").body);
    let listing = bare.clone().with("/models", r#"{"data":[{"id":"m"}]}"#);
    for (server, flags) in [(bare.clone(), "--model m"), (bare, "--model m --api openai-chat"), (listing, "")]
    {
        let plan = server.connect(flags).await.unwrap();
        assert_eq!(
            (plan.api, &*plan.model, plan.dialect.without_v1),
            (Api::OpenaiChat, "m", true),
            "{flags}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_embedding_model_that_leads_the_list_is_passed_over() {
    let list = r#"{"data":[{"id":"nomic-embed-text:latest"},{"id":"m"}]}"#;
    assert_eq!(
        Pages::recorded(&["ollama/v1_chat_stream_usage"]).with("/v1/models", list).found("").await.1,
        "m"
    );
    let tags = r#"{"models":[{"name":"e","details":{"family":"nomic-bert"}},{"name":"m"}]}"#;
    assert_eq!(Pages::recorded(&["ollama/api_chat_stream"]).with("/api/tags", tags).found("").await.1, "m");
}

#[tokio::test(start_paused = true)]
async fn an_api_without_ignore_eos_is_not_held_to_it() {
    let holds =
        async |name| Pages::recorded(&[name]).connect("--model m").await.unwrap().dialect.holds_length();
    assert!(holds("llama.cpp/chat_stream").await);
    assert!(!holds("llama.cpp/messages_stream").await && !holds("ollama/api_chat_stream").await);
}

#[tokio::test(start_paused = true)]
async fn sglang_alone_has_no_ignore_eos_in_its_responses() {
    for (owner, holds) in [("sglang", false), ("vllm", true)] {
        let list = format!(r#"{{"data":[{{"id":"m","owned_by":"{owner}"}}]}}"#);
        let pages = Pages::recorded(&["llama.cpp/responses_stream"]).with("/v1/models", list);
        assert_eq!(
            pages.connect("--api openai-responses").await.unwrap().dialect.holds_length(),
            holds,
            "{owner}"
        );
    }
}
