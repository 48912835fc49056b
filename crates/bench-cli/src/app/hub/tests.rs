//! Against a stand-in that answers as the hub does.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Redirect, Response};
use tempfile::TempDir;

use super::download::Download;
use super::environment::Environment;
use super::files::{fetch_model, fetch_tokenizer};
use crate::data::exit::{Exit, Result};

const MAIN: &str = "1111111111111111111111111111111111111111";
const PULL_REQUEST: &str = "2222222222222222222222222222222222222222";
const TOKEN: &str = "hf_stand_in_71";

fn answer(path: &str, headers: &HeaderMap) -> Response {
    let refuse = |status: StatusCode, code: &'static str| (status, [("x-error-code", code)]).into_response();
    let (repository, rest) = path[1..].split_once("/resolve/").unwrap();
    let (revision, file) = rest.split_once('/').unwrap();
    let has_token = headers.get("authorization").is_some_and(|value| *value == format!("Bearer {TOKEN}"));
    if headers.contains_key("authorization") && !has_token {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    let commit = match revision {
        "main" | MAIN => MAIN,
        "refs%2Fpr%2F1" | PULL_REQUEST => PULL_REQUEST,
        _ => return refuse(StatusCode::NOT_FOUND, "RevisionNotFound"),
    };
    match (repository, file) {
        ("gpt2", _) => Redirect::temporary(&format!("/a/model/resolve/{rest}")).into_response(),
        ("a/gated", _) if !has_token => refuse(StatusCode::UNAUTHORIZED, "GatedRepo"),
        ("a/sentencepiece", _) | (_, "chat_template.jinja") => refuse(StatusCode::NOT_FOUND, "EntryNotFound"),
        ("a/model" | "a/gated", _) => {
            ([("x-repo-commit", commit)], format!("{file} at {commit}")).into_response()
        }
        _ => refuse(StatusCode::UNAUTHORIZED, "RepoNotFound"),
    }
}

struct Hub {
    environment: Environment,
    asked: Arc<Mutex<Vec<String>>>,
    folder: TempDir,
}

impl Hub {
    async fn start() -> Self {
        let asked: Arc<Mutex<Vec<String>>> = Arc::default();
        let log = asked.clone();
        let routes = axum::Router::new().fallback(move |uri: Uri, headers: HeaderMap| {
            log.lock().unwrap().push(uri.path().rsplit('/').next().unwrap().to_owned());
            std::future::ready(answer(uri.path(), &headers))
        });
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async move { axum::serve(listener, routes).await });
        let folder = TempDir::new().unwrap();
        let environment =
            Environment { endpoint, cache: folder.path().into(), token: None, is_offline: false };
        Self { environment, asked, folder }
    }

    async fn tokenizer(&self, name: &str) -> Result<PathBuf> {
        fetch_tokenizer(&mut Download::new(&self.environment, name)?).await
    }

    async fn model(&self, name: &str) -> Result<PathBuf> {
        fetch_model(&mut Download::new(&self.environment, name)?).await
    }

    /// The files asked for since the last call.
    fn asked(&self) -> Vec<String> {
        std::mem::take(&mut self.asked.lock().unwrap())
    }
}

#[tokio::test]
async fn files_land_where_python_looks_for_them() {
    let hub = Hub::start().await;
    for (name, folder, commit) in [
        ("gpt2", "models--gpt2", MAIN),
        ("a/model/tokenizer.json", "models--a--model", MAIN),
        ("a/model@refs/pr/1", "models--a--model", PULL_REQUEST),
        (&*format!("a/model@{PULL_REQUEST}"), "models--a--model", PULL_REQUEST),
    ] {
        let path = hub.tokenizer(name).await.unwrap();
        assert_eq!(path, hub.folder.path().join(format!("{folder}/snapshots/{commit}/tokenizer.json")));
        assert_eq!(fs::read_to_string(&path).unwrap(), format!("tokenizer.json at {commit}"));
    }
    let saved = |name: &str| fs::read_to_string(hub.folder.path().join(name)).unwrap();
    assert_eq!(
        [saved("models--gpt2/refs/main"), saved("models--a--model/refs/refs/pr/1")],
        [MAIN, PULL_REQUEST]
    );
}

#[tokio::test]
async fn a_download_is_as_readable_as_any_new_file() {
    let hub = Hub::start().await;
    let ordinary = hub.folder.path().join("ordinary");
    fs::write(&ordinary, "").unwrap();
    let permissions = |path: PathBuf| fs::metadata(path).unwrap().permissions();
    assert_eq!(permissions(hub.tokenizer("a/model").await.unwrap()), permissions(ordinary));
}

#[tokio::test]
async fn a_partly_filled_cache_is_completed_and_a_full_one_needs_no_network() {
    let mut hub = Hub::start().await;
    let folder = hub.model("a/model").await.unwrap();
    fs::remove_file(folder.join("tokenizer_config.json")).unwrap();
    hub.asked();

    hub.environment.is_offline = true;
    assert_eq!((hub.model("a/model").await.unwrap(), hub.asked().len()), (folder.clone(), 0));
    hub.environment.is_offline = false;
    hub.model("a/model").await.unwrap();
    assert_eq!(hub.asked(), ["tokenizer_config.json"]);
    assert!(folder.join("tokenizer_config.json").is_file());
    hub.model("a/model").await.unwrap();
    assert!(hub.asked().is_empty());
}

#[tokio::test]
async fn any_part_of_a_split_gguf_brings_all_and_gives_the_first() {
    let hub = Hub::start().await;
    let first = hub.model("a/model/q4-00002-of-00002.gguf").await.unwrap();
    assert!(first.ends_with("q4-00001-of-00002.gguf") && first.is_file());
    assert!(first.with_file_name("q4-00002-of-00002.gguf").is_file());
    assert!(hub.model("a/model/best-of-n.gguf").await.unwrap().ends_with("best-of-n.gguf"));
}

#[tokio::test]
async fn a_model_that_cannot_run_is_refused_before_its_weights_and_leaves_no_file() {
    let hub = Hub::start().await;
    for (name, file) in [("a/model", "config.json"), ("a/model/iq2.gguf", "iq2.gguf")] {
        let mut download = Download::new(&hub.environment, name).unwrap();
        download.preview = |_, _| Err("it is unknown".into());
        let failure = fetch_model(&mut download).await.unwrap_err();
        assert_eq!(
            (failure.exit, failure.message),
            (Exit::Usage, format!("cannot run a/model/{file}: it is unknown"))
        );
        assert!(download.cached(file).is_none() && hub.asked().iter().all(|asked| asked == file));
    }
}

#[tokio::test]
async fn each_refusal_has_its_own_words() {
    let mut hub = Hub::start().await;
    for (name, cause, concerns_token) in [
        ("a/sentencepiece", "no tokenizer.json", false),
        ("a/model@v9", "no revision v9", false),
        ("a/gated", "it is gated", true),
        ("a/misspelt", "no such model", true),
    ] {
        let failure = hub.tokenizer(name).await.unwrap_err();
        assert!(failure.exit == Exit::Usage && failure.message.contains(cause), "{failure}");
        assert_eq!(failure.message.contains("HF_TOKEN"), concerns_token, "{failure}");
    }
    hub.environment.token = Some(TOKEN.into());
    hub.tokenizer("a/gated").await.unwrap();
}

#[tokio::test]
async fn an_expired_token_opens_a_public_model_and_is_named_for_a_gated_one() {
    let mut hub = Hub::start().await;
    hub.environment.token = Some("hf_expired_73".into());
    assert!(hub.model("a/model").await.unwrap().join("model.safetensors").is_file());
    let failure = hub.tokenizer("a/gated").await.unwrap_err();
    assert!(failure.message.contains("it is gated") && failure.message.contains("expired"), "{failure}");
}

#[tokio::test]
async fn a_gguf_in_a_subfolder_lands_in_the_same_subfolder() {
    let hub = Hub::start().await;
    let first = hub.model("a/model/Q4/m-00002-of-00002.gguf").await.unwrap();
    assert_eq!(
        first,
        hub.folder.path().join(format!("models--a--model/snapshots/{MAIN}/Q4/m-00001-of-00002.gguf"))
    );
    let second = fs::read_to_string(first.with_file_name("m-00002-of-00002.gguf")).unwrap();
    assert_eq!(second, format!("Q4/m-00002-of-00002.gguf at {MAIN}"));
}

fn environment(home: &Path, variables: &str) -> Environment {
    let value = |name: &str| variables.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    Environment::read(home, |name| value(name).map(Into::into))
}

#[test]
fn the_cache_and_the_token_are_found_as_python_finds_them() {
    let home = TempDir::new().unwrap();
    for folder in [".cache/huggingface", "xdg/huggingface", "hf", "elsewhere"] {
        fs::create_dir_all(home.path().join(folder)).unwrap();
        fs::write(home.path().join(folder).join("token"), format!("hf_in_{folder}\n")).unwrap();
    }
    for (variables, cache, token) in [
        ("HF_HOME=", ".cache/huggingface/hub", Some("hf_in_.cache/huggingface")),
        ("XDG_CACHE_HOME=~/xdg", "xdg/huggingface/hub", Some("hf_in_xdg/huggingface")),
        ("XDG_CACHE_HOME=~/xdg HF_HOME=~/hf", "hf/hub", Some("hf_in_hf")),
        ("HF_HOME=~/hf HF_HUB_CACHE=~/elsewhere/hub", "elsewhere/hub", Some("hf_in_hf")),
        ("HF_HOME=~/hf HF_TOKEN_PATH=~/elsewhere/token", "hf/hub", Some("hf_in_elsewhere")),
        ("HUGGINGFACE_HUB_CACHE=~/old HF_TOKEN=hf_given_72", "old", Some("hf_given_72")),
        ("HF_HOME=~/hf HF_HUB_DISABLE_IMPLICIT_TOKEN=1", "hf/hub", None),
    ] {
        let found = environment(home.path(), variables);
        assert_eq!((found.cache, found.token.as_deref()), (home.path().join(cache), token), "{variables}");
    }
}
