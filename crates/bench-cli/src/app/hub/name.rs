//! What a user writes to mean a model on the hub: `[OWNER/]MODEL[@REVISION]`, or `OWNER/MODEL/FILE`.

#[derive(Debug, PartialEq)]
pub struct Name<'a> {
    pub repository: &'a str,
    /// A branch, a tag or a commit.
    pub revision: &'a str,
    pub file: Option<&'a str>,
}

pub fn is_name(text: &str) -> bool {
    Name::parse(text).is_some()
}

/// Safe as one part of a path and of a URL.
pub fn is_plain(part: &str) -> bool {
    !part.is_empty()
        && !part.starts_with('.')
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// The same for each part of a file's path within its repository.
pub fn is_plain_path(path: &str) -> bool {
    path.split('/').all(is_plain)
}

impl<'a> Name<'a> {
    /// The revision may stand before a file at the top of the repository, or after any file.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (path, revision) = text.split_once('@').unwrap_or((text, "main"));
        let ((repository, file), (revision, later_file)) = (
            split_file(path, path.match_indices('/').nth(1)),
            split_file(revision, revision.rmatch_indices('/').next()),
        );
        let parts = repository.split('/').count();
        let fits = match (file, later_file) {
            (None, None) => parts <= 2,
            // `models/q8_0.gguf` is a path.
            (Some(file), None) | (None, Some(file)) => parts == 2 && is_plain_path(file),
            (Some(_), Some(_)) => false,
        };
        let is_safe = is_plain_path(repository) && is_plain_path(revision);
        (fits && is_safe).then_some(Self { repository, revision, file: file.or(later_file) })
    }
}

/// If `path` names a file, that begins after `slash`.
fn split_file<'a>(path: &'a str, slash: Option<(usize, &str)>) -> (&'a str, Option<&'a str>) {
    if !path.ends_with(".gguf") && !path.ends_with(".json") {
        return (path, None);
    }
    let (folder, file) = slash.map_or(("", path), |(at, _)| (&path[..at], &path[at + 1..]));
    (folder, Some(file))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_lack_its_owner_and_may_have_a_revision_and_a_file() {
        for (text, repository, revision, file) in [
            ("gpt2", "gpt2", "main", None),
            ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct", "main", None),
            ("a/b@refs/pr/1", "a/b", "refs/pr/1", None),
            ("a/b/q8_0.gguf", "a/b", "main", Some("q8_0.gguf")),
            ("a/b/q8_0.gguf@v1", "a/b", "v1", Some("q8_0.gguf")),
            ("a/b/Q4_K_M/m-00001-of-00002.gguf@v1", "a/b", "v1", Some("Q4_K_M/m-00001-of-00002.gguf")),
            ("a/b@v1/tokenizer.json", "a/b", "v1", Some("tokenizer.json")),
        ] {
            assert_eq!(Name::parse(text), Some(Name { repository, revision, file }));
        }
    }

    #[test]
    fn paths_are_not_taken_for_hub_names() {
        let paths = "./model ../a/b /models/a models/q8_0.gguf tokenizer.json a/b/c builtin:tiny a/b?c a/ a@ a@../b a/b/../c.gguf a/b//c.gguf";
        for path in paths.split(' ') {
            assert!(!is_name(path), "{path}");
        }
    }
}
