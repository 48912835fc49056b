//! Images and audio: those that a dataset names, and synthetic ones.

mod folders;
mod item;
mod length;
mod picture;
mod sound;

pub use folders::MediaFolders;
pub use item::{Media, MediaKind};
pub use picture::Pictures;
pub use sound::sound;
