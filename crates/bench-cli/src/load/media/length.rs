//! The length of compressed sound. Servers tell it only as they bill it, in whole seconds.

use std::io::Cursor;

use lofty::config::ParseOptions;
use lofty::file::AudioFile;
use lofty::probe::Probe;

use crate::data::units::Micros;

/// To the millisecond. Absent for WebM, and where the file does not say.
pub fn of_sound(bytes: &[u8]) -> Option<Micros> {
    let probe = Probe::new(Cursor::new(bytes)).options(ParseOptions::new().read_tags(false));
    let length = probe.guess_file_type().ok()?.read().ok()?.properties().duration();
    Micros::try_from(length.as_micros()).ok().filter(|length| *length > 0)
}

#[cfg(test)]
mod tests {
    use super::of_sound;

    #[test]
    fn a_flac_has_the_length_of_its_samples() {
        // 16 kHz, one channel of 16 bits, and 33,600 samples.
        let stream = (16_000_u64 << 44 | 15 << 36 | 33_600).to_be_bytes();
        let flac =
            [&b"fLaC\x80\0\0\x22\x10\0\x10\0\0\0\0\0\0\0"[..], &stream, &[0; 16], &[0xff; 64]].concat();
        assert_eq!((of_sound(&flac), of_sound(&flac[..12])), (Some(2_100_000), None));
    }

    #[test]
    fn an_mp3_has_the_length_of_its_frames() {
        // Each holds 1,152 samples at 48 kHz, in 384 bytes.
        let frame = [&[0xff, 0xfb, 0x94, 0xc0][..], &[0; 380]].concat();
        assert_eq!(of_sound(&frame.repeat(100)), Some(2_400_000));
    }
}
