//! Downloads from the Hugging Face hub into its usual cache.
//!
//! hf-hub supplies the cache's place, layout and token. Its downloaders are not used: one ignores the system's
//! TLS roots and the other brings a second HTTP and TLS stack.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::{Cache, Repo};
use reqwest::{Method, StatusCode, redirect::Policy};

use crate::app::terminal;
use crate::data::exit::{Failure, Result};
use crate::data::{secrets, text};
use crate::load::transport;

/// Whether `name` has the form `owner/model`, or `owner/model/file.gguf`.
pub fn is_name(name: &str) -> bool {
    let parts: Vec<&str> = name.split('/').collect();
    let is_file = name.ends_with(".gguf") || name.ends_with(".json");
    parts.iter().all(|part| is_plain(part)) && parts.len() == if is_file { 3 } else { 2 }
}

/// A name that is safe as one part of a path and of a URL.
fn is_plain(part: &str) -> bool {
    !part.is_empty()
        && !part.starts_with('.')
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

pub async fn tokenizer(name: &str) -> Result<PathBuf> {
    Download::new(name).file("tokenizer.json").await
}

/// The folder of a safetensors model, or the file of a GGUF one.
#[cfg(feature = "engine")]
pub async fn model(name: &str) -> Result<PathBuf> {
    const INDEX: &str = "model.safetensors.index.json";
    const WEIGHTS: &str = "model.safetensors";
    if let Some((repository, file)) = name.rsplit_once('/').filter(|_| name.ends_with(".gguf")) {
        return Download::new(repository).file(file).await;
    }
    let mut download = Download::new(name);
    let config = download.file("config.json").await?;
    download.file("tokenizer.json").await?;
    // The weights come last: once they are there, what is missing beside them does not exist.
    if download.cached(WEIGHTS).or_else(|| download.cached(INDEX)).is_none() {
        for extra in ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"] {
            download.optional_file(extra).await?;
        }
    }
    if download.cached(INDEX).is_some() || download.optional_file(WEIGHTS).await?.is_none() {
        let index = std::fs::read(download.file(INDEX).await?).unwrap_or_default();
        let index: serde_json::Value = serde_json::from_slice(&index).unwrap_or_default();
        for shard in
            index["weight_map"].as_object().into_iter().flatten().filter_map(|(_, shard)| shard.as_str())
        {
            download.file(shard).await?;
        }
    }
    Ok(config.with_file_name(""))
}

struct Download {
    cache: Cache,
    name: String,
    repo: Repo,
    /// Every file comes from one revision: the cached one, if there is one.
    commit: Option<String>,
}

impl Download {
    fn new(name: &str) -> Self {
        let homeless = std::env::var_os("HF_HOME").is_none() && std::env::home_dir().is_none();
        let own_place =
            std::env::var_os("HF_HUB_CACHE").map(PathBuf::from).or(homeless.then(|| ".cache/hub".into()));
        let cache = own_place.map_or_else(Cache::from_env, Cache::new);
        let repo = Repo::model(name.to_owned());
        let commit = std::fs::read_to_string(cache.path().join(repo.folder_name()).join("refs/main")).ok();
        Self { cache, name: name.to_owned(), repo, commit: commit.map(|commit| commit.trim().to_owned()) }
    }

    fn cached(&self, file: &str) -> Option<PathBuf> {
        self.cache.repo(self.repo.clone()).get(file)
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::cannot_measure(format!("cannot download {} from the Hugging Face hub: {cause}", self.name))
    }

    async fn file(&mut self, file: &str) -> Result<PathBuf> {
        let missing =
            format!("it has no {file}, or is private or gated (set HF_TOKEN), or its name is misspelt");
        self.optional_file(file).await?.ok_or_else(|| Failure::usage(self.failure(missing).message))
    }

    async fn optional_file(&mut self, file: &str) -> Result<Option<PathBuf>> {
        if !is_plain(file) {
            return Err(self.failure(format!("{file:?} is not a plain file name")));
        }
        if let Some(path) = self.cached(file) {
            return Ok(Some(path));
        }
        if self.commit.is_none() {
            let Some(head) = self.request(Method::HEAD, file, Policy::none()).await? else { return Ok(None) };
            let commit = head.headers().get("x-repo-commit").and_then(|commit| commit.to_str().ok());
            self.commit = Some(commit.filter(|commit| is_plain(commit)).unwrap_or("main").to_owned());
        }
        let Some(response) = self.request(Method::GET, file, Policy::default()).await? else {
            return Ok(None);
        };
        let (place, commit) = (self.cache.repo(self.repo.clone()), self.commit.as_deref().unwrap_or("main"));
        let path = place.pointer_path(commit).join(file);
        save(response, &path)
            .await
            .map_err(|error| self.failure(format!("{file}: {}", text::with_causes(&*error))))?;
        place.create_ref(commit).map_err(|error| self.failure(error))?;
        Ok(Some(path))
    }

    /// `None` where the hub has no such file for us.
    async fn request(
        &self,
        method: Method,
        file: &str,
        redirects: Policy,
    ) -> Result<Option<reqwest::Response>> {
        if std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| matches!(value.to_lowercase().as_str(), "1" | "true" | "yes" | "on"))
        {
            return Err(self.failure(format!(
                "{file} is not in the cache and HF_HUB_OFFLINE is set; unset it, or name a local folder"
            )));
        }
        let hub = std::env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
        let revision = self.commit.as_deref().unwrap_or("main");
        let url = format!("{}/{}/resolve/{revision}/{file}", hub.trim_end_matches('/'), self.name);
        let unreachable = |error: reqwest::Error| self.failure(text::with_causes(&error.without_url()));
        let client =
            transport::http::download_client()?.redirect(redirects).read_timeout(Duration::from_secs(300));
        let mut request = client.build().map_err(unreachable)?.request(method, url);
        if let Some(token) =
            std::env::var("HF_TOKEN").ok().filter(|token| !token.is_empty()).or_else(|| self.cache.token())
        {
            secrets::register(&token);
            request = request.bearer_auth(token);
        }
        let response = request.send().await.map_err(unreachable)?;
        match response.status() {
            StatusCode::NOT_FOUND | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Ok(None),
            _ => response.error_for_status().map(Some).map_err(unreachable),
        }
    }
}

/// The file appears only once it is whole.
async fn save(
    mut response: reqwest::Response,
    path: &Path,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let folder = path.with_file_name("");
    std::fs::create_dir_all(&folder)?;
    let mut partial = tempfile::NamedTempFile::new_in(&folder)?;
    let bar = terminal::download_bar(
        &path.file_name().unwrap_or_default().to_string_lossy(),
        response.content_length(),
    );
    while let Some(bytes) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        partial.write_all(&bytes)?;
        bar.inc(bytes.len() as u64);
    }
    partial.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn paths_are_not_taken_for_hub_names() {
        for name in ["HuggingFaceTB/SmolLM2-135M-Instruct", "owner/model/q8_0.gguf"] {
            assert!(super::is_name(name), "{name}");
        }
        for path in
            ["./model", "../a/b", "/models/a", "models/q8_0.gguf", "model", "a/b/c", "builtin:tiny", "a/b?c"]
        {
            assert!(!super::is_name(path), "{path}");
        }
    }
}
