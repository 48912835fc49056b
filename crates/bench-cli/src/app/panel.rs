//! Lines at the foot of the terminal that are drawn again and again, and leave nothing behind.
//!
//! indicatif lays them out. Its own drawing counts lines back from the end, so the `^C` that a terminal echoes, a
//! pressed Enter or a resized window leaves lines standing. Here the cursor rests on an empty line above the panel, and
//! all below it is erased. No mode of the terminal is changed, so there is nothing to restore.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

use console::Term;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle, TermLike};

const ERASE_BELOW: &str = "\r\x1b[J";

/// What draws the panel that is on the screen; empty without one.
static SHOWN: Mutex<String> = Mutex::new(String::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// CI systems often lend a terminal, and then keep all that is written to it.
pub fn is_possible() -> bool {
    let is_set = |name| std::env::var(name).is_ok_and(|value| !["", "0", "false"].contains(&value.as_str()));
    let is_dumb = std::env::var("TERM").is_ok_and(|name| name == "dumb");
    cfg!(not(test)) && io::stderr().is_terminal() && !is_dumb && !is_set("CI")
}

/// The panel goes when the bar is dropped.
pub fn bar(length: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let target = if is_possible() {
        ProgressDrawTarget::term_like_with_hz(Box::new(Panel::default()), 10)
    } else {
        ProgressDrawTarget::hidden()
    };
    let bar = ProgressBar::with_draw_target(Some(length), target);
    bar.with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear)
}

/// Writes a line that stays, above the panel.
pub fn write_line(line: &str) {
    let shown = lock(&SHOWN);
    let erase = if shown.is_empty() { "" } else { ERASE_BELOW };
    let _ = io::stderr().write_all(format!("{erase}{line}\n{shown}").as_bytes());
}

/// For an exit that drops nothing. A drawing that a stalled terminal holds up is not waited for.
pub fn erase_now() {
    if SHOWN.try_lock().is_ok_and(|shown| !shown.is_empty()) {
        let _ = io::stderr().write_all(ERASE_BELOW.as_bytes());
    }
}

/// The lines of the next drawing.
#[derive(Debug, Default)]
struct Panel(Mutex<Vec<String>>);

impl TermLike for Panel {
    fn width(&self) -> u16 {
        Term::stderr().size().1.saturating_sub(1).max(1)
    }

    /// The lines are cut to the screen in `flush`.
    fn height(&self) -> u16 {
        u16::MAX
    }

    fn write_str(&self, text: &str) -> io::Result<()> {
        let line = Some(text.trim_end()).filter(|line| !line.is_empty());
        lock(&self.0)
            .extend(line.map(|line| console::truncate_str(line, self.width().into(), "").into_owned()));
        Ok(())
    }

    fn write_line(&self, text: &str) -> io::Result<()> {
        self.write_str(text)
    }

    fn flush(&self) -> io::Result<()> {
        let mut lines = std::mem::take(&mut *lock(&self.0));
        lines.truncate(usize::from(Term::stderr().size().0).saturating_sub(2));
        let mut shown = lock(&SHOWN);
        let was_shown = !std::mem::take(&mut *shown).is_empty();
        if lines.is_empty() {
            return io::stderr().write_all(if was_shown { ERASE_BELOW.as_bytes() } else { b"" });
        }
        // Each line is written over the last, which does not flicker as erasing them first would.
        *shown = format!("\r\x1b[K\n{}\x1b[J\x1b[{}A\r", lines.join("\x1b[K\n"), lines.len());
        io::stderr().write_all(shown.as_bytes())
    }

    fn clear_line(&self) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_up(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_down(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_right(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_left(&self, _: usize) -> io::Result<()> {
        Ok(())
    }
}
