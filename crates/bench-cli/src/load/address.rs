//! A server's URL, in whichever form the user had it to hand.

use base64::Engine;
use http::{HeaderMap, HeaderValue};
use url::Url;

use crate::data::api::Api;
use crate::data::exit::{Failure, Result};
use crate::data::secrets;
use crate::load::protocol::MODEL_LIST;

#[derive(Clone, PartialEq)]
pub struct Address {
    /// With its credentials and query, which go with every request and into no output.
    url: Url,
    root: String,
    /// What stands for `/v1`: gateways serve the same routes below other names.
    v1: String,
    /// The API that the URL's route names.
    pub api: Option<Api>,
    /// The model that the URL's path names.
    pub model: Option<String>,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        Ok(Self::of_server(text, Self::checked_url(text, "--url", "http://localhost:8000")?))
    }

    /// One page, which the empty route leads to. `usual_path` stands in where the URL has none.
    pub fn of_page(text: &str, flag: &str, usual_path: &str) -> Result<Self> {
        let url = Self::checked_url(text, flag, &format!("http://localhost:8002{usual_path}"))?;
        let root = if url.path() == "/" { usual_path } else { url.path() }.to_owned();
        Ok(Self { root, v1: String::new(), api: None, model: None, url })
    }

    fn checked_url(text: &str, flag: &str, example: &str) -> Result<Url> {
        // The text is never echoed: if it does not parse, its password cannot be told from the rest.
        let bad = |cause: &dyn std::fmt::Display| {
            Failure::usage(format!("{flag}: {cause}; write it like {example}"))
        };
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
        let scheme = match scheme {
            "grpc" => "http",
            "grpcs" => "https",
            other => other,
        };
        let url = Url::parse(&format!("{scheme}://{rest}")).map_err(|e| bad(&e))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(bad(&format!("the scheme {} is not http or https", url.scheme())));
        }
        register_secrets(&url);
        Ok(url)
    }

    fn of_server(text: &str, url: Url) -> Self {
        let path = url.path().trim_end_matches('/');
        let (base, is_v1, by_route) = split_route(path).unwrap_or((path, false, None));
        let root = base.strip_suffix("/v1").unwrap_or(base).to_owned();
        let v1 = if is_v1 { base.to_owned() } else { format!("{root}/v1") };
        let is_grpc = ["grpc://", "grpcs://"].iter().any(|scheme| text.trim().starts_with(scheme));
        let by_scheme = Api::all().find(|api| is_grpc && api.protocol().is_grpc());
        let by_host =
            Api::all().find(|api| api.protocol().host().is_some_and(|host| url.host_str() == Some(host)));
        let model = Api::all().find_map(|api| api.protocol().model_in_path(path)).map(decode);
        Self { root, v1, api: by_scheme.or(by_route).or(by_host), model, url }
    }

    /// Whether the URL names a route for one text, in an API that also has one for conversations.
    pub fn wants_single_prompt(&self) -> bool {
        let route = self.api.and_then(|api| api.protocol().single_prompt_route());
        route.is_some_and(|route| self.url.path().trim_end_matches('/').ends_with(route))
    }

    /// Whether the scheme, host and port are the same. A key goes to no other place.
    pub fn same_origin(&self, other: &Self) -> bool {
        self.url.origin() == other.url.origin()
    }

    /// Another page of the same server.
    pub fn page(&self, route: &str) -> Self {
        Self { root: format!("{}{route}", self.root), ..self.clone() }
    }

    pub fn page_with_query(&self, route: &str, query: &[(&str, String)]) -> Self {
        let mut page = Self { root: format!("{}{route}", self.root.trim_end_matches('/')), ..self.clone() };
        page.url.query_pairs_mut().extend_pairs(query);
        page
    }

    /// A page on another port of the same host, without this address's credentials.
    pub fn page_on_port(&self, port: u16, path: &str) -> Option<Self> {
        Self::of_page(&format!("{}://{}:{port}", self.url.scheme(), self.url.host()?), "", path).ok()
    }

    pub fn url(&self, route: &str) -> Url {
        let mut url = self.url.clone();
        url.set_path(&match route.strip_prefix("/v1/") {
            Some(rest) => format!("{}/{rest}", self.v1),
            None => format!("{}{route}", self.root),
        });
        url
    }

    /// What a request in `api` carries: the protocol's headers, and the user's `own`, which win.
    pub fn headers(&self, api: Api, key: Option<&HeaderValue>, own: &HeaderMap) -> HeaderMap {
        let mut headers = api.protocol().headers(&self.url, key);
        headers.extend(own.clone());
        headers
    }

    pub fn is_tls(&self) -> bool {
        self.url.scheme() == "https"
    }

    pub fn port(&self) -> u16 {
        self.url.port_or_known_default().unwrap_or(80)
    }

    pub fn is_loopback(&self) -> bool {
        crate::data::plan::is_loopback(&self.url)
    }
}

/// What stands before the longest route that `path` ends in, whether that takes the place of `/v1`, and the
/// route's API unless several share it.
fn split_route(path: &str) -> Option<(&str, bool, Option<Api>)> {
    let matches: Vec<_> =
        Api::all().filter_map(|api| Some((api.protocol().strip_route(path)?, api))).collect();
    let Some(&((base, is_v1), api)) = matches.iter().min_by_key(|((base, _), _)| base.len()) else {
        return Some((path.strip_suffix(MODEL_LIST.trim_start_matches("/v1"))?, true, None));
    };
    let is_shared = matches.iter().any(|((other_base, _), other)| *other_base == base && *other != api);
    Some((base, is_v1, (!is_shared).then_some(api)))
}

fn decode(part: &str) -> String {
    percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned()
}

fn register_secrets(url: &Url) {
    let secret = url.password().unwrap_or(url.username());
    if !secret.is_empty() {
        secrets::register(secret);
        secrets::register(&decode(secret));
        let basic = format!("{}:{}", decode(url.username()), decode(url.password().unwrap_or_default()));
        secrets::register(&base64::engine::general_purpose::STANDARD.encode(basic));
    }
    url.query_pairs().for_each(|(name, value)| secrets::register_header(&name, &value));
}

/// The server's root, without credentials.
impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.url.origin().ascii_serialization(), self.root)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chat_url(text: &str) -> String {
        Address::parse(text).unwrap().url("/v1/chat/completions").to_string()
    }

    #[test]
    fn every_form_of_url_reaches_the_same_route() {
        for form in [
            "h:8000",
            "http://h:8000/",
            "http://h:8000/v1/",
            "http://h:8000/v1/chat/completions",
            "h:8000/v1/models",
        ] {
            assert_eq!(chat_url(form), "http://h:8000/v1/chat/completions", "{form}");
        }
        assert_eq!(chat_url("https://h/team/v1"), "https://h/team/v1/chat/completions");
        assert_eq!(
            chat_url("https://h/deploy/x/chat/completions?v=2"),
            "https://h/deploy/x/chat/completions?v=2"
        );
        assert_eq!(Address::parse("h/v1/completions").unwrap().api, Some(Api::OpenaiCompletions));
    }

    #[test]
    fn a_whole_route_names_its_api_and_is_reached_again() {
        for (route, api) in [
            ("/v1/responses", Some(Api::OpenaiResponses)),
            ("/v1/messages", Some(Api::Anthropic)),
            ("/completion", Some(Api::Llamacpp)),
            ("/api/chat", Some(Api::Ollama)),
            ("/api/generate", Some(Api::Ollama)),
            ("/generate_stream", Some(Api::Tgi)),
            ("/generate", None),
            ("/v2/models/org/m/versions/2/generate_stream", Some(Api::Triton)),
        ] {
            let address = Address::parse(&format!("h:1/team{route}")).unwrap();
            assert_eq!((address.api, address.url(route).path()), (api, &*format!("/team{route}")));
            assert_eq!(address.url("/v1/models").path(), "/team/v1/models", "{route}");
            assert_eq!(address.wants_single_prompt(), route == "/api/generate");
            assert_eq!(address.model.as_deref(), (api == Some(Api::Triton)).then_some("org/m/versions/2"));
        }
        let grpc = Address::parse("grpcs://h:8001").unwrap();
        assert_eq!((grpc.api, grpc.is_tls()), (Some(Api::TritonGrpc), true));
        assert_eq!(Address::parse("https://api.anthropic.com").unwrap().api, Some(Api::Anthropic));
    }

    #[test]
    fn azure_gets_the_key_in_its_own_header_and_the_model_from_the_url() {
        let key = HeaderValue::from_static("k");
        let read = |url| {
            let address = Address::parse(url).unwrap();
            let headers = address.headers(Api::OpenaiChat, Some(&key), &HeaderMap::new());
            (headers.get("api-key") == Some(&key), address.model)
        };
        for url in ["h/openai/deployments/demo?api-version=1", "h/openai/deployments/demo/chat/completions"] {
            assert_eq!(read(url), (true, Some("demo".into())), "{url}");
        }
        assert_eq!(read("https://mine.openai.azure.com/openai/v1"), (true, None));
        assert_eq!(read("h/v1"), (false, None));
    }

    #[test]
    fn a_page_on_another_port_has_no_credentials() {
        let address = Address::parse("http://ann:pw-74x@[::1]:8000/v1?key=k-75xx").unwrap();
        assert_eq!(
            address.page_on_port(8002, "/metrics").unwrap().url("").as_str(),
            "http://[::1]:8002/metrics"
        );
    }

    #[test]
    fn credentials_are_neither_shown_nor_echoed() {
        assert_eq!(Address::parse("http://ann:pw-71x@h:1/v1?key=k-72xx").unwrap().to_string(), "http://h:1");
        assert_eq!(secrets::redact("pw-71x k-72xx YW5uOnB3LTcxeA=="), "[redacted] [redacted] [redacted]");
        assert!(!Address::parse("http://ann:pw-73x@h:port").err().unwrap().message.contains("pw-73x"));
    }

    #[test]
    fn loopback_is_known_in_every_spelling() {
        for host in
            ["localhost", "api.localhost", "127.0.0.1", "127.8.0.1", "[::1]", "0.0.0.0", "[::ffff:127.0.0.1]"]
        {
            assert!(Address::parse(host).unwrap().is_loopback(), "{host}");
        }
        assert!(!Address::parse("localhost.example").unwrap().is_loopback());
    }
}
