//! Unpacks a gzip body as its pieces arrive.

use std::io::{self, Write};

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;

/// gzip packs at most about a thousandfold, so one step gives at most about 4 MiB.
const STEP: usize = 4 << 10;

pub struct Gunzip {
    decoder: MultiGzDecoder<Vec<u8>>,
    packed: Bytes,
    is_empty: bool,
}

impl Gunzip {
    pub fn new() -> Self {
        Self { decoder: MultiGzDecoder::new(Vec::new()), packed: Bytes::new(), is_empty: true }
    }

    /// Call only after `unpack` has given `None`.
    pub fn push(&mut self, packed: Bytes) {
        self.is_empty &= packed.is_empty();
        self.packed = packed;
    }

    /// The next plain bytes, or `None` if more input is needed.
    pub fn unpack(&mut self) -> io::Result<Option<Bytes>> {
        while !self.packed.is_empty() {
            let step = self.packed.len().min(STEP);
            self.decoder.write_all(&self.packed[..step])?;
            self.decoder.flush()?;
            self.packed.advance(step);
            if !self.decoder.get_ref().is_empty() {
                return Ok(Some(std::mem::take(self.decoder.get_mut()).into()));
            }
        }
        Ok(None)
    }

    /// Fails if the body was cut short or its checksum is wrong.
    pub fn finish(&mut self) -> io::Result<()> {
        if self.is_empty { Ok(()) } else { self.decoder.try_finish() }
    }
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::write::GzEncoder;

    use super::*;

    #[test]
    fn each_flushed_piece_is_unpacked_at_once_and_a_missing_end_is_noticed() {
        let (mut encoder, mut gunzip) = (GzEncoder::new(Vec::new(), Compression::fast()), Gunzip::new());
        for piece in ["data: one\n\n", "data: two\n\n"] {
            encoder.write_all(piece.as_bytes()).and_then(|()| encoder.flush()).unwrap();
            gunzip.push(std::mem::take(encoder.get_mut()).into());
            assert_eq!((gunzip.unpack().unwrap(), gunzip.unpack().unwrap()), (Some(piece.into()), None));
        }
        assert!(gunzip.finish().is_err());
    }

    #[test]
    fn a_large_body_is_unpacked_in_bounded_steps() {
        let (mut encoder, mut gunzip) = (GzEncoder::new(Vec::new(), Compression::fast()), Gunzip::new());
        encoder.write_all(&vec![0; 6 << 20]).unwrap();
        gunzip.push(encoder.finish().unwrap().into());
        let sizes: Vec<_> =
            std::iter::from_fn(|| gunzip.unpack().unwrap()).map(|plain| plain.len()).collect();
        assert!(sizes.iter().all(|size| *size < 5 << 20) && sizes.iter().sum::<usize>() == 6 << 20);
        gunzip.finish().unwrap();
    }
}
