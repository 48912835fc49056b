//! Fetches single files of one revision, unless the cache has them.

use std::cell::Cell;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::{Method, Response, StatusCode, redirect::Policy};

use super::cache::{self, Cache};
use super::environment::Environment;
use super::name::{Name, is_plain, is_plain_path};
use crate::app::terminal;
use crate::data::exit::{Failure, Result};
use crate::data::text;
use crate::load::address::Address;
use crate::load::transport;

/// A mirror may fetch a large file itself before it sends the first byte.
const LONGEST_SILENCE: Duration = Duration::from_secs(300);
/// reqwest's own default.
const MOST_REDIRECTS: usize = 10;
/// No header of a model is longer, and a file that says nothing within this much is left to its reader.
const LONGEST_PREVIEW: usize = 64 << 20;

/// Given a file's name and first bytes, says whether they show that it can be used, or else why it cannot.
pub type Preview = fn(&str, &[u8]) -> Result<bool, String>;

pub struct Download<'a> {
    environment: &'a Environment,
    pub name: Name<'a>,
    cache: Cache,
    /// Every file comes from one commit: the cached one, if there is one.
    commit: Option<String>,
    /// The hub has answered the token with 401, so it is no longer sent.
    is_token_refused: Cell<bool>,
    /// Stops a download as soon as it shows itself useless.
    pub preview: Preview,
}

impl<'a> Download<'a> {
    pub fn new(environment: &'a Environment, name: &'a str) -> Result<Self> {
        let name = Name::parse(name)
            .ok_or_else(|| Failure::usage(format!("{name} is not a name on the Hugging Face hub")))?;
        let cache = Cache::new(&environment.cache, name.repository);
        let commit = cache.commit_of(name.revision);
        Ok(Self {
            environment,
            name,
            cache,
            commit,
            is_token_refused: Cell::new(false),
            preview: |_, _| Ok(true),
        })
    }

    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        Some(self.cache.path(self.commit.as_ref()?, file)).filter(|path| path.is_file())
    }

    #[cfg(any(feature = "engine", test))]
    pub async fn file(&mut self, file: &str) -> Result<PathBuf> {
        let found = self.optional_file(file).await?;
        found.ok_or_else(|| self.refusal(format!("the hub has no {file} under that name")))
    }

    /// `None` where the hub has no such file.
    pub async fn optional_file(&mut self, file: &str) -> Result<Option<PathBuf>> {
        if !is_plain_path(file) {
            return Err(self.failure(format!("{file:?} is not a plain file name")));
        }
        if self.commit.is_none() {
            self.commit = self.resolve(file).await?;
        }
        let Some(commit) = self.commit.as_deref() else { return Ok(None) };
        if let Some(path) = self.cached(file) {
            return Ok(Some(path));
        }
        if self.cache.is_missing(commit, file) {
            return Ok(None);
        }
        let response = self.request(Method::GET, commit, file, Policy::default()).await?;
        if response.status() == StatusCode::NOT_FOUND {
            // A mirror's bare 404 may not last, and Python would believe the marker too.
            if header(&response, "x-error-code") == "EntryNotFound" {
                self.cache.mark_missing(commit, file);
            }
            return Ok(None);
        }
        let path = self.cache.path(commit, file);
        self.save(response, file, &path).await?;
        Ok(Some(path))
    }

    async fn save(&self, mut response: Response, file: &str, path: &Path) -> Result<()> {
        let failed = |error: &(dyn std::error::Error + 'static)| {
            self.failure(format!("{file}: {}", text::with_causes(error)))
        };
        let mut draft = cache::draft_of(path).map_err(|error| failed(&error))?;
        let bar = terminal::download_bar(file, response.content_length());
        let mut head = Some(Vec::new());
        while let Some(bytes) = response.chunk().await.map_err(|error| failed(&error.without_url()))? {
            draft.write_all(&bytes).map_err(|error| failed(&error))?;
            bar.inc(bytes.len() as u64);
            let Some(start) = &mut head else { continue };
            // Looking again only when the head has doubled keeps the work linear.
            let has_doubled = (start.len() + bytes.len()).checked_ilog2() > start.len().checked_ilog2();
            start.extend_from_slice(&bytes);
            if has_doubled && (self.judge(file, start)? || start.len() >= LONGEST_PREVIEW) {
                head = None;
            }
        }
        draft.persist(path).map(drop).map_err(|error| failed(&error))
    }

    pub fn judge(&self, file: &str, start: &[u8]) -> Result<bool> {
        (self.preview)(file, start)
            .map_err(|cause| Failure::usage(format!("cannot run {}/{file}: {cause}", self.name.repository)))
    }

    /// Asks which commit the revision is. `None` where the hub has no such file.
    async fn resolve(&self, file: &str) -> Result<Option<String>> {
        // A renamed model, such as gpt2, redirects within the hub. The file servers beyond it know no commit.
        let within_hub = Policy::custom(|attempt| {
            let is_within = attempt.previous().iter().all(|from| from.origin() == attempt.url().origin());
            if is_within && attempt.previous().len() < MOST_REDIRECTS {
                attempt.follow()
            } else {
                attempt.stop()
            }
        });
        let revision = self.name.revision.replace('/', "%2F");
        let response = self.request(Method::HEAD, &revision, file, within_hub).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        // Not every mirror names the commit.
        let commit = Some(header(&response, "x-repo-commit")).filter(|commit| is_plain(commit));
        let commit = commit.map_or(revision, str::to_owned);
        let saved = self.cache.save_commit(self.name.revision, &commit);
        saved.map_err(|error| self.failure(format!("{}: {error}", self.environment.cache.display())))?;
        Ok(Some(commit))
    }

    /// A 404 that concerns only the file is a response; any other refusal is an error.
    async fn request(
        &self,
        method: Method,
        revision: &str,
        file: &str,
        redirects: Policy,
    ) -> Result<Response> {
        let Environment { endpoint, token, is_offline, .. } = self.environment;
        if *is_offline {
            return Err(self.failure(format!(
                "{file} is not in the cache and HF_HUB_OFFLINE is set; unset it, or name a local folder"
            )));
        }
        let unreachable = |error: reqwest::Error| self.failure(text::with_causes(&error.without_url()));
        let mut client =
            transport::http::download_client()?.redirect(redirects).read_timeout(LONGEST_SILENCE);
        if Address::parse(endpoint).is_ok_and(|address| address.is_loopback()) {
            client = client.no_proxy();
        }
        let url = format!("{endpoint}/{}/resolve/{revision}/{file}", self.name.repository);
        let request = client.build().map_err(unreachable)?.request(method, url);
        let with_token = token.as_ref().filter(|_| !self.is_token_refused.get()).zip(request.try_clone());
        let response = match with_token {
            Some((token, copy)) => Some(copy.bearer_auth(token).send().await.map_err(unreachable)?),
            None => None,
        };
        // An expired token fails even a public model.
        let response = match response {
            Some(response) if response.status() != StatusCode::UNAUTHORIZED => response,
            refused => {
                if refused.is_some() {
                    self.is_token_refused.set(true);
                    terminal::say("note: the Hugging Face hub refuses your token; going on without it.");
                }
                request.send().await.map_err(unreachable)?
            }
        };
        let access = match token {
            Some(_) if self.is_token_refused.get() => "renew your token, which may have expired",
            Some(_) => "check that your token has access",
            None => "set HF_TOKEN",
        };
        Err(self.refusal(match (header(&response, "x-error-code"), response.status()) {
            ("RevisionNotFound", _) => format!("it has no revision {}", revision.replace("%2F", "/")),
            ("GatedRepo", _) => format!("it is gated; accept its terms on the hub, and {access}"),
            ("RepoNotFound", _) | (_, StatusCode::UNAUTHORIZED) => {
                format!("there is no such model, nor a local file or folder; if it is private, {access}")
            }
            (_, StatusCode::FORBIDDEN) => format!("access is denied; {access}"),
            (_, StatusCode::NOT_FOUND) => return Ok(response),
            _ => return response.error_for_status().map_err(unreachable),
        }))
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Failure {
        let name = self.name.repository;
        Failure::cannot_measure(format!("cannot download {name} from the Hugging Face hub: {cause}"))
    }

    /// A failure that the user's choice of name causes.
    pub fn refusal(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::usage(self.failure(cause).message)
    }
}

/// Empty where it is absent.
fn header<'r>(response: &'r Response, name: &str) -> &'r str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
