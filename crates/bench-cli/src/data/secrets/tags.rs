//! Tells hidden values apart without giving them away.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use ring::hmac;

/// It is in no report, since with it a weak password could be guessed from its tag.
const KEY_FILE: &str = ".tag-key";

/// The tags of one folder: equal values have equal tags there, and unrelated ones elsewhere.
pub struct Tags {
    key: Vec<u8>,
}

impl Tags {
    /// With a new key if the folder has none.
    pub fn of(folder: &Path) -> Self {
        Self { key: fs::read(folder.join(KEY_FILE)).unwrap_or_else(|_| rand::random::<[u8; 32]>().into()) }
    }

    pub fn save(&self, folder: &Path) -> io::Result<()> {
        match File::options().write(true).create_new(true).mode(0o600).open(folder.join(KEY_FILE)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            created => created?.write_all(&self.key),
        }
    }

    /// `shown`, and after it eight hex digits that stand for `hidden`.
    pub fn tagged(&self, shown: &str, hidden: &str) -> String {
        let digest = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.key), hidden.as_bytes());
        let tag: String = digest.as_ref().iter().take(4).map(|byte| format!("{byte:02x}")).collect();
        format!("{shown} ({tag})")
    }
}
