//! Synthetic JPEG images that compress as photographs do, and that no cache has seen.
//!
//! Encoding a whole image for each request would cost a core at 50 requests a second. A JPEG's restart intervals
//! decode apart from each other, so one image is encoded once, and each request gets a new first interval. That
//! changes pixels as well as bytes, and servers key their caches on one or the other.

use jpeg_encoder::{ColorType, Encoder, SamplingFactor};
use memchr::memmem;
use rand::Rng;

use super::item::{Media, MediaKind};

/// What cameras and browsers commonly save at.
const QUALITY: u8 = 85;
/// The side of the blocks that a JPEG with halved colour resolution is coded in.
const BLOCK: u16 = 16;
const MOST_NEW_BLOCKS: u16 = 8;
/// The grain in brightness that gives about 1.9 bits a pixel, as a photograph has.
const GRAIN: f32 = 9.0;

pub struct Pictures {
    /// All before the first interval, and all after it.
    head: Vec<u8>,
    tail: Vec<u8>,
    new_blocks: u16,
}

impl Pictures {
    pub const SMALLEST_SIDE: u16 = BLOCK;

    pub fn new(width: u16, height: u16) -> Self {
        let new_blocks = (width / BLOCK).clamp(1, MOST_NEW_BLOCKS);
        let whole = encode(width, height, new_blocks);
        let first = first_interval(&whole);
        Self { head: whole[..first.start].into(), tail: whole[first.end..].into(), new_blocks }
    }

    pub fn next(&self) -> Media {
        let patch = encode(self.new_blocks * BLOCK, BLOCK, self.new_blocks);
        let bytes = [&self.head, &patch[first_interval(&patch)], &self.tail].concat();
        Media::new(MediaKind::Image, "jpeg", None, bytes.into())
    }
}

fn encode(width: u16, height: u16, interval: u16) -> Vec<u8> {
    let mut jpeg = Vec::new();
    let mut encoder = Encoder::new(&mut jpeg, QUALITY);
    encoder.set_sampling_factor(SamplingFactor::F_2_2);
    encoder.set_restart_interval(interval);
    // It fails only on a side of zero, which the flag refuses.
    let _ = encoder.encode(&pixels(width.into(), height.into()), width, height, ColorType::Ycbcr);
    jpeg
}

/// From the end of the scan's header to the first restart marker, or else to the end of the image.
fn first_interval(jpeg: &[u8]) -> std::ops::Range<usize> {
    /// The marker, and the header of a scan of three components.
    const SCAN_HEADER: usize = 14;
    let Some(start) = memmem::find(jpeg, b"\xff\xda").map(|marker| marker + SCAN_HEADER) else { return 0..0 };
    start..memmem::find(&jpeg[start..], b"\xff\xd0").map_or(jpeg.len() - 2, |length| start + length)
}

/// Each pixel is the mean of the two before it, with noise. As in nature, fine detail is fainter than coarse.
fn pixels(width: usize, height: usize) -> Vec<u8> {
    /// Keeps values from wandering out of range.
    const PULL: f32 = 0.499;
    let mut rng = rand::rng();
    let mut above = vec![[0.0_f32; 3]; width];
    let mut pixels = Vec::with_capacity(3 * width * height);
    for _ in 0..height {
        let mut left = above[0];
        for pixel in &mut above {
            let noise = rng.random::<u32>().to_le_bytes();
            for (channel, grain) in [GRAIN, GRAIN / 4.0, GRAIN / 4.0].into_iter().enumerate() {
                pixel[channel] = PULL * (pixel[channel] + left[channel])
                    + grain * (f32::from(noise[channel]) / 127.5 - 1.0);
                pixels.push((128.0 + pixel[channel]) as u8);
            }
            left = *pixel;
        }
    }
    pixels
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_image_is_new_and_as_large_as_a_photograph() {
        let pictures = Pictures::new(330, 250);
        let (first, second) = (pictures.next(), pictures.next());
        assert_ne!(first.bytes(), second.bytes());
        let size = imagesize::blob_size(first.bytes()).unwrap();
        assert_eq!((size.width, size.height), (330, 250));
        let bits_a_pixel = first.bytes().len() as f64 * 8.0 / (330.0 * 250.0);
        assert!((1.0..2.5).contains(&bits_a_pixel), "{bits_a_pixel}");
        assert!(Pictures::new(16, 16).next().bytes().ends_with(b"\xff\xd9"));
    }
}
