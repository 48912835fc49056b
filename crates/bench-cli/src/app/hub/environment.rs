//! The variables that `huggingface_hub` reads, in its order of precedence.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::data::secrets;

pub struct Environment {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub is_offline: bool,
}

impl Environment {
    pub fn of_process() -> Self {
        Self::read(&std::env::home_dir().unwrap_or_default(), |name| std::env::var_os(name))
    }

    /// An empty variable counts as unset.
    pub fn read(home: &Path, lookup: impl Fn(&str) -> Option<OsString>) -> Self {
        let first =
            |names: &[&str]| names.iter().filter_map(|name| lookup(name)).find(|value| !value.is_empty());
        let text = |names: &[&str]| first(names).and_then(|value| value.into_string().ok());
        let is_on = |names: &[&str]| {
            text(names).is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on"))
        };
        let path = |names: &[&str]| {
            let path = PathBuf::from(first(names)?);
            Some(path.strip_prefix("~").map_or(path.clone(), |rest| home.join(rest)))
        };
        let caches = path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| home.join(".cache"));
        let hf_home = path(&["HF_HOME"]).unwrap_or_else(|| caches.join("huggingface"));
        let token_file = path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| hf_home.join("token"));
        let token = text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
            .or_else(|| std::fs::read_to_string(token_file).ok())
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty() && !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]));
        token.iter().for_each(|token| secrets::register(token));
        let endpoint = text(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| hf_home.join("hub")),
            token,
            is_offline: is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
        }
    }
}
