//! Synthetic sound with the pitch and rhythm of speech, new each time.

use std::f32::consts::{PI, TAU};
use std::io::Cursor;

use hound::{SampleFormat, WavSpec, WavWriter};
use rand::Rng;

use super::item::{Media, MediaKind};
use crate::data::units::{Micros, SECOND};

/// What speech models listen at, so that no server has to resample.
const SAMPLE_RATE: u32 = 16_000;

/// Mono WAV of 16 bits.
pub fn sound(duration: Micros) -> Media {
    let samples = (duration * u64::from(SAMPLE_RATE) / SECOND) as u32;
    let mut wav = Cursor::new(Vec::new());
    // Writing to memory cannot fail.
    let _ = write(&mut wav, samples);
    Media::new(MediaKind::Audio, "wav", Some(duration), wav.into_inner().into())
}

fn write(wav: &mut Cursor<Vec<u8>>, samples: u32) -> hound::Result<()> {
    let spec = WavSpec {
        channels: 1,
        sample_rate: SAMPLE_RATE,
        bits_per_sample: 16,
        sample_format: SampleFormat::Int,
    };
    let mut file = WavWriter::new(wav, spec)?;
    let mut writer = file.get_i16_writer(samples);
    std::iter::repeat_with(syllable)
        .flatten()
        .take(samples as usize)
        .for_each(|sample| writer.write_sample(sample));
    writer.flush()?;
    file.finalize()
}

/// A voice's pulses, each ringing at a vowel's resonance, that swell and fade.
fn syllable() -> impl Iterator<Item = i16> {
    let mut rng = rand::rng();
    let length = rng.random_range(SAMPLE_RATE / 8..SAMPLE_RATE / 3);
    let (pitch_hz, resonance_hz) = (rng.random_range(100..220), rng.random_range(300.0..900.0_f32));
    let (period, loudness) = (SAMPLE_RATE / pitch_hz, rng.random_range(6000.0..16_000.0_f32));
    (0..length).map(move |sample| {
        let since_pulse = (sample % period) as f32;
        let ring = (TAU * resonance_hz * since_pulse / SAMPLE_RATE as f32).sin()
            * (1.0 - since_pulse / period as f32);
        (loudness * ring * (PI * sample as f32 / length as f32).sin()) as i16
    })
}
