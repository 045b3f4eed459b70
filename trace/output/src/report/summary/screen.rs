//! Fits the summary on one screen, however many processes, notes and findings it has.

use profd_analysis::units;

use super::blocks::{Block, Part, blocks};
use super::item::Item;
use super::topic::Topic;
use crate::report::terminal::{self, WIDTH};

const LABEL_WIDTH: usize = 16;
const AMOUNTS_WIDTH: usize = 19;
const SCREEN_LINES: usize = 30;
/// Longer text is cut in the middle, so that no name can push the rest off the screen.
const MAX_FINDING_WIDTH: usize = 320;
const MAX_SENTENCE_WIDTH: usize = 800;
const REST: &str = "`profctl report --format json` has all";

/// These cover the start of the process too, which would drown what the steps do.
#[rustfmt::skip]
const WITH_START_UP: [Topic; 4] = [Topic::UserLine, Topic::UserFunction, Topic::NativeFunction, Topic::UserWait];

/// What is left out next, while the screen is too full.
enum Cut {
    Rankings,
    /// All but the first sentence of each kind, as when each process has the same note.
    Repeats,
    /// The evidence and advice of findings after this many.
    DetailsAfter(usize),
    NotesAfter(usize),
}

const CUTS: [Cut; 6] = [
    Cut::Rankings,
    Cut::Repeats,
    Cut::DetailsAfter(2),
    Cut::NotesAfter(3),
    Cut::DetailsAfter(1),
    Cut::NotesAfter(1),
];

pub fn lines(items: &[Item]) -> Vec<String> {
    let mut screen = Screen {
        blocks: blocks(items),
        notes_left_out: 0,
        is_shortened: false,
    };
    if items.iter().any(|item| item.topic == Topic::StartUp) {
        screen
            .blocks
            .retain(|block| !WITH_START_UP.contains(&block.topic));
    }
    for cut in CUTS {
        while screen.lines(SCREEN_LINES).len() > SCREEN_LINES && screen.cut(&cut) {}
    }
    screen.lines(usize::MAX)
}

struct Screen {
    blocks: Vec<Block>,
    notes_left_out: usize,
    /// More than rankings has been left out.
    is_shortened: bool,
}

impl Screen {
    /// Makes one cut of this kind. False if there is none left to make.
    fn cut(&mut self, cut: &Cut) -> bool {
        let blocks = &mut self.blocks;
        let is_made = match *cut {
            Cut::Rankings => {
                let order = |at: &usize| blocks[*at].topic.drop_order();
                let next = (0..blocks.len())
                    .filter(|at| order(at) > 0)
                    .max_by_key(order);
                return next.map(|at| blocks.remove(at)).is_some();
            }
            Cut::Repeats => {
                let repeating = |block: &&mut Block| !block.is_finding() && block.parts.len() > 1;
                let longest =
                    (blocks.iter_mut().filter(repeating)).max_by_key(|one| one.parts.len());
                longest
                    .map(|block| block.repeats = block.parts.drain(1..).count())
                    .is_some()
            }
            Cut::DetailsAfter(count) => {
                let findings = blocks.iter_mut().filter(|block| block.is_finding());
                let detailed = findings.skip(count).filter(|block| block.parts.len() > 1);
                detailed
                    .last()
                    .map(|block| block.parts.truncate(1))
                    .is_some()
            }
            Cut::NotesAfter(count) => {
                let first = blocks.partition_point(|block| !block.is_note());
                let kept = (blocks.len() - first).saturating_sub(1).min(SCREEN_LINES);
                if kept >= count {
                    let dropped = blocks.drain(first + kept..);
                    self.notes_left_out += dropped.map(|note| 1 + note.repeats).sum::<usize>();
                }
                kept >= count
            }
        };
        self.is_shortened |= is_made;
        is_made
    }

    /// It may stop once it has more than `enough`.
    fn lines(&self, enough: usize) -> Vec<String> {
        let (mut lines, mut previous) = (Vec::new(), None::<&Block>);
        for block in &self.blocks {
            let follows_finding = previous.is_some_and(Block::is_finding);
            lines.extend((block.is_finding() != follows_finding).then(String::new));
            let goes_on = block.is_note() && previous.is_some_and(Block::is_note);
            lines.extend(block_lines(block, if goes_on { "" } else { &block.label }));
            previous = Some(block);
            if lines.len() > enough {
                break;
            }
        }
        lines.extend(self.is_shortened.then(|| match self.notes_left_out {
            0 => format!("(Shortened to fit a screen; {REST}.)"),
            count => format!("(Shortened to fit a screen, by {count} of the notes; {REST}.)"),
        }));
        lines
    }
}

fn block_lines(block: &Block, label: &str) -> Vec<String> {
    let width = WIDTH - LABEL_WIDTH - 2;
    let most = match block.is_finding() {
        true => MAX_FINDING_WIDTH,
        false => MAX_SENTENCE_WIDTH,
    };
    // What is past a screen will be cut anyway.
    let body = block
        .parts
        .iter()
        .take(SCREEN_LINES)
        .map(|part| match part {
            Part::Sentence(text) | Part::Headline(text) => {
                let mut text = units::shorten(text, most);
                text.extend((block.repeats > 0).then(|| format!(" (and {} more)", block.repeats)));
                textwrap::fill(&text, width).replace('\u{a0}', " ")
            }
            Part::Entry([time, percent, name]) => {
                let name = terminal::shorten(name, width - AMOUNTS_WIDTH);
                format!("{time:>9}  {percent:>6}  {name}")
            }
        });
    let body = Vec::from_iter(body).join("\n");
    let (mut labels, mut body) = (label.lines(), body.lines());
    let rows = std::iter::from_fn(|| match (labels.next(), body.next()) {
        (None, None) => None,
        (label, line) => Some((label.unwrap_or_default(), line.unwrap_or_default())),
    });
    rows.map(|(label, line)| format!("{label:LABEL_WIDTH$}  {line}"))
        .collect()
}
