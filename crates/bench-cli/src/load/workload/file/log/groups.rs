//! Numbers a log's groups, and gives each a name that may be shown.

use foldhash::HashMap;

use super::row::Entry;
use crate::data::observed::{Grouping, Labels, Log};
use crate::data::{secrets, text};

/// Further groups of a kind go unnamed. Past the second limit so do new mixes of keys and users.
const MOST_GROUPS: usize = 50_000;
const MOST_LABELS: usize = 500_000;
const LONGEST_NAME: usize = 60;

#[derive(Default)]
pub struct Groups {
    log: Log,
    /// By the hashes of their values, so that no key is held.
    groups: [HashMap<u64, u16>; Grouping::ALL.len()],
    places: HashMap<Labels, u32>,
}

impl Groups {
    /// The place of its labels, with its groups.
    pub fn place(&mut self, entry: &Entry) -> u32 {
        let mut labels = entry.labels;
        for grouping in Grouping::ALL {
            let alias = entry.key_alias.as_deref().filter(|_| grouping == Grouping::Key);
            let Some(value) = entry.groups[grouping as usize].as_deref().or(alias) else { continue };
            let (known, names) =
                (&mut self.groups[grouping as usize], &mut self.log.names[grouping as usize]);
            let hash = std::hash::BuildHasher::hash_one(known.hasher(), value);
            labels.groups[grouping as usize] = known.get(&hash).copied().or_else(|| {
                (names.len() < MOST_GROUPS).then(|| {
                    names.push(shown(grouping, value, alias));
                    *known.entry(hash).or_insert(names.len() as u16 - 1)
                })
            });
        }
        self.place_of(labels)
    }

    pub fn labels(&self, place: u32) -> Labels {
        self.log.labels[place as usize]
    }

    pub fn place_of(&mut self, mut labels: Labels) -> u32 {
        // First without what tells single callers apart, and at last without any group.
        for (most, dropped) in
            [(MOST_LABELS, &[Grouping::Key, Grouping::User][..]), (2 * MOST_LABELS, &Grouping::ALL)]
        {
            if self.places.len() >= most && !self.places.contains_key(&labels) {
                dropped.iter().for_each(|grouping| labels.groups[*grouping as usize] = None);
            }
        }
        *self.places.entry(labels).or_insert_with(|| {
            self.log.labels.push(labels);
            self.log.labels.len() as u32 - 1
        })
    }

    pub fn into_log(self) -> Log {
        self.log
    }
}

/// A key is shown by its alias or a short hash. A user is always shown by a hash, and so is any name that holds an
/// address or may be a key.
fn shown(grouping: Grouping, value: &str, alias: Option<&str>) -> String {
    let host = |url: url::Url| Some(format!("{}:{}", url.host_str()?, url.port_or_known_default()?));
    let name = match grouping {
        Grouping::Key => alias.map(str::to_owned),
        Grouping::User => None,
        Grouping::Worker => url::Url::parse(value).ok().and_then(host).or(Some(value.into())),
        Grouping::Team | Grouping::Model => Some(value.into()),
    };
    let is_private = |name: &String| {
        name.contains('@')
            || name.contains("sk-") && name.split(|c: char| !c.is_alphanumeric()).any(|word| word == "sk")
            || secrets::redact_in_name(name) != *name
            || grouping != Grouping::Worker && name.parse::<std::net::IpAddr>().is_ok()
    };
    name.filter(|name| !is_private(name)).map_or_else(
        || {
            let digest = ring::digest::digest(&ring::digest::SHA256, value.as_bytes());
            digest.as_ref()[..4].iter().fold("#".to_owned(), |hash, byte| hash + &format!("{byte:02x}"))
        },
        |name| text::printable(&text::excerpt(&name, LONGEST_NAME)),
    )
}
