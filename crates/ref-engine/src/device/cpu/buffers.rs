//! Working memory that grows to the largest step so far.

const LINE_VALUES: usize = 16;

/// Starts on a cache line, so that a product writes whole lines and no two threads share one.
pub fn prefix(buffer: &mut Vec<f32>, len: usize) -> &mut [f32] {
    buffer.resize(buffer.len().max(len + LINE_VALUES), 0.0);
    let start = first_line(buffer);
    &mut buffer[start..start + len]
}

pub fn first_line(buffer: &[f32]) -> usize {
    (buffer.as_ptr().addr() / size_of::<f32>()).wrapping_neg() % LINE_VALUES
}
