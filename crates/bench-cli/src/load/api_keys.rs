//! The API keys at hand, and which server may have which.

use http::HeaderValue;

use super::address::Address;
use crate::data::api::Api;
use crate::data::exit::{Failure, Result};
use crate::data::secrets;

pub const OWN_VARIABLE: &str = "LLMBENCH_API_KEY";

#[derive(Clone, Default, PartialEq)]
pub struct ApiKeys {
    /// Given to llmbench, and so meant for the servers that it was given.
    own: Option<String>,
    of_vendors: Vec<VendorKey>,
}

/// A key that is set for a vendor's own clients, and goes only where they would send it.
#[derive(Clone, PartialEq)]
struct VendorKey {
    variable: &'static str,
    key: String,
    servers: Vec<Address>,
}

impl ApiKeys {
    /// `variable` reads the environment.
    pub fn new(flag: Option<&str>, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let registered = |key: Option<String>| {
            let key = key.map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
            key.inspect(|key| secrets::register(key))
        };
        let own = registered(flag.map(str::to_owned)).or_else(|| registered(variable(OWN_VARIABLE)));
        own.as_deref().map(header_value).transpose()?;
        let mut of_vendors: Vec<VendorKey> = Vec::new();
        for vendor in Api::all().map(|api| api.protocol().vendor()) {
            if of_vendors.iter().all(|known| known.variable != vendor.key_variable)
                && let Some(key) = registered(variable(vendor.key_variable))
            {
                let urls = [Some(format!("https://{}", vendor.host)), variable(vendor.base_url_variable)];
                let servers = urls.iter().flatten().filter_map(|url| Address::parse(url).ok()).collect();
                of_vendors.push(VendorKey { variable: vendor.key_variable, key, servers });
            }
        }
        Ok(Self { own, of_vendors })
    }

    /// Where a gateway stands in for several vendors, `api` chooses among them.
    pub fn for_server(&self, server: &Address, api: Api) -> Result<Option<HeaderValue>> {
        let allowed =
            self.of_vendors.iter().filter(|vendor| vendor.servers.iter().any(|own| own.same_origin(server)));
        let chosen = allowed.min_by_key(|vendor| vendor.variable != api.protocol().vendor().key_variable);
        self.own.as_ref().or(chosen.map(|vendor| &vendor.key)).map(|key| header_value(key)).transpose()
    }
}

fn header_value(key: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::from_str(key)
        .map_err(|_| Failure::usage("the API key holds a line break or control character"))?;
    value.set_sensitive(true);
    Ok(value)
}

/// What to do about a 401 or 403.
pub fn advice(api: Api) -> String {
    let vendor = api.protocol().vendor();
    format!(
        "Pass a valid key with --api-key or {OWN_VARIABLE}. {} goes only to {}, or to the server in {}.",
        vendor.key_variable, vendor.host, vendor.base_url_variable
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(flag: Option<&str>, more: &[(&str, &str)], url: &str, api: Api) -> Option<String> {
        let keys = [("OPENAI_API_KEY", "zq80"), ("ANTHROPIC_API_KEY", "zq81")];
        let variable = |name: &str| {
            keys.iter().chain(more).find(|(own, _)| *own == name).map(|(_, value)| value.to_string())
        };
        let key = ApiKeys::new(flag, variable).unwrap().for_server(&Address::parse(url).unwrap(), api);
        key.unwrap().map(|key| key.to_str().unwrap().to_owned())
    }

    #[test]
    fn a_vendors_key_goes_only_to_its_host_and_over_tls() {
        for (url, key) in [
            ("https://api.openai.com/v1", Some("zq80")),
            ("https://api.anthropic.com", Some("zq81")),
            ("http://api.openai.com", None),
            ("https://api.openai.com:8443", None),
            ("https://api.openai.com.example", None),
            ("https://h.example/api.openai.com", None),
            ("localhost:8000", None),
        ] {
            for api in [Api::OpenaiChat, Api::Anthropic, Api::Ollama] {
                assert_eq!(sent(None, &[], url, api).as_deref(), key, "{url} {api}");
            }
        }
    }

    #[test]
    fn a_base_url_admits_its_own_server_and_a_given_key_goes_to_any() {
        let bases = [("OPENAI_BASE_URL", "http://h:1/v1"), ("ANTHROPIC_BASE_URL", "http://h:1")];
        assert_eq!(sent(None, &bases, "h:1", Api::OpenaiChat).unwrap(), "zq80");
        assert_eq!(sent(None, &bases, "h:1", Api::Anthropic).unwrap(), "zq81");
        assert_eq!(sent(None, &bases, "h:2", Api::OpenaiChat), None);
        assert_eq!(sent(Some("zq82"), &bases, "h:1", Api::OpenaiChat).unwrap(), "zq82");
        assert_eq!(sent(None, &[(OWN_VARIABLE, "zq83")], "h:2", Api::OpenaiChat).unwrap(), "zq83");
    }
}
