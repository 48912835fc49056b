//! One image or sound, and the checks on it.

use std::io::Read;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use bytes::Bytes;
use imagesize::ImageType;
use serde::{Deserialize, Serialize};

use super::folders::MediaFolders;
use crate::data::text;
use crate::data::units::{Micros, SECOND};

/// Twice an hour of speech as 16 kHz WAV. Servers take 25 MB by default.
const LARGEST_FILE: u64 = 256 << 20;
/// No path is longer, so a longer text is the file itself in base64.
const LONGEST_PATH: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MediaKind {
    Image,
    Audio,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Media {
    pub kind: MediaKind,
    /// `jpeg`, `png`, `wav` and so on. Empty for a link.
    pub format: String,
    /// Known for WAV.
    pub duration: Option<Micros>,
    source: Source,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Source {
    /// As a dataset names it. It is read again when its request is built, so that a dataset may be of any size.
    File {
        name: String,
        checksum: u32,
    },
    /// For the server to fetch.
    Link(String),
    Bytes(#[serde(with = "as_base64")] Bytes),
}

impl Media {
    pub(super) fn new(kind: MediaKind, format: &str, duration: Option<Micros>, bytes: Bytes) -> Self {
        Self { kind, format: format.into(), duration, source: Source::Bytes(bytes) }
    }

    /// `reference` is a URL, base64 with or without `data:`, or the path of a file in `folders`.
    pub fn named(kind: MediaKind, reference: &str, folders: &MediaFolders) -> Result<Self, String> {
        let reference = reference.trim();
        if reference.starts_with("http://") || reference.starts_with("https://") {
            return Ok(Self {
                kind,
                format: String::new(),
                duration: None,
                source: Source::Link(reference.into()),
            });
        }
        let name = reference.strip_prefix("file://").unwrap_or(reference);
        let decode = |data: &str| STANDARD_PAD_INDIFFERENT.decode(data.replace(['\r', '\n'], ""));
        let media = if let Some((_, data)) =
            reference.strip_prefix("data:").and_then(|url| url.split_once(','))
        {
            decode(data).map_err(|_| "it is not base64".into()).and_then(|bytes| Self::checked(kind, bytes))
        } else if let Some(inline) = decode(name)
            .ok()
            .map(|bytes| Self::checked(kind, bytes))
            .filter(|inline| inline.is_ok() || name.len() > LONGEST_PATH)
        {
            inline
        } else {
            read(name, folders).and_then(|bytes| Self::checked(kind, bytes)).map(|media| {
                let mut checksum = flate2::Crc::new();
                checksum.update(media.bytes());
                Self { source: Source::File { name: name.into(), checksum: checksum.sum() }, ..media }
            })
        };
        media.map_err(|cause| format!("{}: {cause}", text::excerpt(name, 120)))
    }

    /// The content tells the format, whatever the name says.
    fn checked(kind: MediaKind, bytes: Vec<u8>) -> Result<Self, String> {
        let (format, duration) = match kind {
            MediaKind::Image => (image_format(&bytes)?, None),
            MediaKind::Audio => audio_format(&bytes)?,
        };
        Ok(Self::new(kind, format, duration, bytes.into()))
    }

    /// Reads the file, if it is one.
    pub fn load(&mut self, folders: &MediaFolders) -> Result<(), String> {
        if let Source::File { name, .. } = &self.source {
            self.source =
                Source::Bytes(read(name, folders).map_err(|cause| format!("{name}: {cause}"))?.into());
        }
        Ok(())
    }

    /// Empty for a link, and for a file that is not loaded.
    pub fn bytes(&self) -> &[u8] {
        if let Source::Bytes(bytes) = &self.source { bytes } else { &[] }
    }

    pub fn link(&self) -> Option<&str> {
        if let Source::Link(url) = &self.source { Some(url) } else { None }
    }

    pub fn base64(&self) -> String {
        STANDARD.encode(self.bytes())
    }

    pub fn mime_type(&self) -> String {
        match (self.kind, &*self.format) {
            (MediaKind::Image, format) => format!("image/{format}"),
            (MediaKind::Audio, "mp3") => "audio/mpeg".into(),
            (MediaKind::Audio, format) => format!("audio/{format}"),
        }
    }

    /// Its link, or a `data:` URL.
    pub fn url(&self) -> String {
        self.link().map(str::to_owned).unwrap_or_else(|| {
            let mut url = format!("data:{};base64,", self.mime_type());
            STANDARD.encode_string(self.bytes(), &mut url);
            url
        })
    }
}

fn read(name: &str, folders: &MediaFolders) -> Result<Vec<u8>, String> {
    let path = folders.find(name)?;
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes));
    match read.map_err(|error| error.to_string())? as u64 {
        size if size > LARGEST_FILE => Err(format!("it is over the limit of {} MiB", LARGEST_FILE >> 20)),
        _ => Ok(bytes),
    }
}

fn image_format(bytes: &[u8]) -> Result<&'static str, String> {
    let (format, end_marker): (_, &[u8]) = match imagesize::image_type(bytes) {
        Ok(ImageType::Jpeg) => ("jpeg", b"\xff\xd9"),
        Ok(ImageType::Png) => ("png", b"IEND"),
        Ok(ImageType::Gif) => ("gif", b"\0;"),
        Ok(ImageType::Webp) => ("webp", b""),
        _ => return Err("it is not a JPEG, PNG, GIF or WebP image".into()),
    };
    let has_pixels = imagesize::blob_size(bytes).is_ok_and(|size| size.width > 0 && size.height > 0);
    if has_pixels && memchr::memmem::rfind(bytes, end_marker).is_some() {
        Ok(format)
    } else {
        Err(format!("the {} image is damaged or cut short", format.to_uppercase()))
    }
}

fn audio_format(bytes: &[u8]) -> Result<(&'static str, Option<Micros>), String> {
    let format = match bytes {
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'A', b'V', b'E', ..] => {
            return Ok(("wav", wav_duration(bytes)?));
        }
        [b'I', b'D', b'3', ..] | [0xff, 0xe2 | 0xe3 | 0xf2 | 0xf3 | 0xfa | 0xfb, ..] => "mp3",
        [b'f', b'L', b'a', b'C', ..] => "flac",
        [b'O', b'g', b'g', b'S', ..] => "ogg",
        [_, _, _, _, b'f', b't', b'y', b'p', ..] => "m4a",
        [0x1a, 0x45, 0xdf, 0xa3, ..] => "webm",
        _ => return Err("it is not WAV, MP3, FLAC, Ogg, M4A or WebM audio".into()),
    };
    Ok((format, super::length::of_sound(bytes)))
}

/// Absent for a compressed WAV, and for one written to a pipe, whose header has no length.
fn wav_duration(bytes: &[u8]) -> Result<Option<Micros>, String> {
    if bytes.get(4..8) == Some(&[0xff; 4]) {
        return Ok(None);
    }
    let wav = match hound::WavReader::new(bytes) {
        Err(hound::Error::Unsupported) => return Ok(None),
        opened => opened.map_err(|_| "the WAV file is damaged or cut short")?,
    };
    let (spec, frames, samples) = (wav.spec(), wav.duration(), wav.len());
    if frames == 0 || u64::from(samples) * u64::from(spec.bits_per_sample / 8) > wav.into_inner().len() as u64
    {
        return Err("the WAV file is empty or cut short".into());
    }
    Ok((u64::from(frames) * SECOND).checked_div(spec.sample_rate.into()))
}

mod as_base64 {
    use base64::Engine;
    use bytes::Bytes;
    use serde::{Deserialize, Deserializer, Serializer};

    use super::STANDARD;

    pub fn serialize<S: Serializer>(bytes: &Bytes, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        STANDARD.decode(String::deserialize(deserializer)?).map(Bytes::from).map_err(serde::de::Error::custom)
    }
}
