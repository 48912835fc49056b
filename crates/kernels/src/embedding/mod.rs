//! Looks up each token's row of weights. On the CPU that is [`crate::PackedMatrix::decode_row`].

mod cuda;
