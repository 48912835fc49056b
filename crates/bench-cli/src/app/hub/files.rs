//! Which files make a tokenizer or a model.

use std::path::PathBuf;

use super::download::Download;
use super::environment::Environment;
use crate::data::exit::Result;

pub async fn tokenizer(name: &str) -> Result<PathBuf> {
    fetch_tokenizer(&mut Download::new(&Environment::of_process(), name)?).await
}

/// The folder of a safetensors model, or the file of a GGUF one.
#[cfg(feature = "engine")]
pub async fn model(name: &str) -> Result<PathBuf> {
    let environment = Environment::of_process();
    let mut download = Download::new(&environment, name)?;
    download.preview = |file, start| match file == "config.json" || file.ends_with(".gguf") {
        true => ref_engine::preview_model(file, start).map_err(|error| error.to_string()),
        false => Ok(true),
    };
    fetch_model(&mut download).await
}

pub(super) async fn fetch_tokenizer(download: &mut Download<'_>) -> Result<PathBuf> {
    let file = download.name.file.unwrap_or("tokenizer.json");
    let found = download.optional_file(file).await?;
    found.ok_or_else(|| {
        download.refusal(format!(
            "the hub has no {file} under that name. llmbench reads no other form of tokenizer; name a model that \
             has this file, or a local copy"
        ))
    })
}

#[cfg(any(feature = "engine", test))]
pub(super) async fn fetch_model(download: &mut Download<'_>) -> Result<PathBuf> {
    const INDEX: &str = "model.safetensors.index.json";
    const WEIGHTS: &str = "model.safetensors";
    if let Some(file) = download.name.file {
        let parts = parts_of(file);
        for part in &parts {
            download.file(part).await?;
        }
        return download.file(parts.first().map_or(file, String::as_str)).await;
    }
    let config = download.optional_file("config.json").await?.ok_or_else(|| {
        let example = format!("{}/FILE.gguf", download.name.repository);
        download.refusal(format!(
            "the hub has no config.json under that name; name a GGUF by its file: {example}"
        ))
    })?;
    // It may have been cached, and so not yet judged.
    download.judge("config.json", &std::fs::read(&config).unwrap_or_default())?;
    fetch_tokenizer(download).await?;
    // Another tool may have cached the weights alone. Yet a cached model must start without a network.
    let has_weights = download.cached(WEIGHTS).or_else(|| download.cached(INDEX)).is_some();
    for extra in ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"] {
        match download.optional_file(extra).await {
            Err(_) if has_weights => {
                crate::app::terminal::say(&format!(
                    "note: cannot ask the hub whether the model has a {extra}; using the cached files only."
                ));
                break;
            }
            asked => drop(asked?),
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

/// All parts of `NAME-00002-of-00003.gguf`. None for a file that is whole.
#[cfg(any(feature = "engine", test))]
fn parts_of(file: &str) -> Vec<String> {
    let parts = || {
        let (start, count) = file.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, _) = start.rsplit_once('-').filter(|(_, part)| part.len() == 5 && count.len() == 5)?;
        Some(
            (1..=count.parse::<u32>().ok()?)
                .map(|part| format!("{stem}-{part:05}-of-{count}.gguf"))
                .collect(),
        )
    };
    parts().unwrap_or_default()
}
