//! What the summary gains on the machine that prints it. Pages and exports, which travel, lack it.

use profd_analysis::{Recording, source};

use super::item::Item;
use super::next::CAPTURE;
use super::topic::Topic;

/// Adds the text of the lines that are blamed. `paths` stand for the recording in a shell.
pub fn localize(items: &mut [Item], recording: &Recording, paths: Option<&str>) {
    let placed = items.iter().enumerate().filter_map(|(at, item)| {
        let (path, line) = item.place()?;
        let capture = recording.captures.iter().find(|one| one.path == path)?;
        Some((at, (capture, line)))
    });
    let (indices, lines): (Vec<_>, Vec<_>) = placed.unzip();
    for (at, source) in indices.into_iter().zip(source::of(&lines)) {
        items[at].source = source;
    }
    if let Some(next) = items.iter_mut().find(|item| item.topic == Topic::Next) {
        next.brief = paths.map(|paths| next.text.replacen(CAPTURE, paths, 1));
    }
}
