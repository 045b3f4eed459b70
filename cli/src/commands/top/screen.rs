//! The live view in a terminal, and its keys.

use std::io::{self, Write, stdout};
use std::pin::pin;
use std::time::{Duration, Instant};

use crossterm::event::{Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::style::{Attribute, Print, SetAttribute};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use profd_analysis::units::shorten;
use profd_capture::names::printable;
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval, sleep_until};
use tokio_stream::StreamExt;

use super::feeds::{Feeds, Frame};
use super::text;
use crate::client::recording::interruptions;

const BETWEEN_FRAMES: Duration = Duration::from_secs(2);
/// Making frames takes at most one part in this many of a CPU.
const SHARE: u32 = 10;
const FIRST_FRAME: Duration = Duration::from_secs(3);
const BETWEEN_SEARCHES: Duration = Duration::from_secs(10);

/// Dropping it gives the terminal back as it was.
struct Screen {
    /// None until the first.
    frame: Option<Frame>,
    chosen: usize,
    shows_lines: bool,
    /// What became of the last key.
    status: String,
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(
            stdout(),
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        let _ = terminal::disable_raw_mode();
    }
}

pub async fn show(feeds: &mut Feeds) -> anyhow::Result<()> {
    let mut interruptions = pin!(interruptions()?);
    terminal::enable_raw_mode()?;
    let mut screen = Screen {
        frame: None,
        chosen: 0,
        shows_lines: false,
        status: String::new(),
    };
    execute!(
        stdout(),
        terminal::EnterAlternateScreen,
        terminal::DisableLineWrap,
        cursor::Hide
    )?;
    let (sender, mut inputs) = mpsc::unbounded_channel();
    std::thread::spawn(
        move || while crossterm::event::read().is_ok_and(|one| sender.send(one).is_ok()) {},
    );
    let mut searches = interval(BETWEEN_SEARCHES);
    searches.set_missed_tick_behavior(MissedTickBehavior::Delay);
    searches.reset();
    let mut next_frame = Instant::now() + FIRST_FRAME;
    screen.draw()?;
    loop {
        tokio::select! {
            () = feeds.receive() => continue,
            _ = interruptions.next() => return Ok(()),
            _ = searches.tick() => feeds.find_jobs().await.unwrap_or_else(|error| screen.status = format!("{error:#}")),
            () = sleep_until(next_frame.into()) => {
                let began = Instant::now();
                screen.replace(feeds.frame()?);
                next_frame = began + BETWEEN_FRAMES.max(SHARE * began.elapsed());
            }
            input = inputs.recv() => match input {
                Some(Event::Key(key)) if !screen.press(key, feeds) => return Ok(()),
                Some(_) => {}
                None => return Ok(()),
            },
        }
        screen.draw()?;
    }
}

impl Screen {
    fn replace(&mut self, frame: Frame) {
        let key = (self.frame.as_ref()).and_then(|old| Some(old.jobs.get(self.chosen)?.key()));
        let same = frame.jobs.iter().position(|one| Some(one.key()) == key);
        self.shows_lines &= same.is_some();
        (self.chosen, self.frame) = (same.unwrap_or(0), Some(frame));
    }

    /// Returns whether to go on.
    fn press(&mut self, key: KeyEvent, feeds: &mut Feeds) -> bool {
        let jobs = self.frame.as_ref().map_or(&[][..], |frame| &frame.jobs);
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return false,
            KeyCode::Char('q') => return false,
            KeyCode::Up | KeyCode::Char('k') => self.chosen = self.chosen.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') if self.chosen + 1 < jobs.len() => self.chosen += 1,
            KeyCode::Enter | KeyCode::Char('l') => self.shows_lines ^= !jobs.is_empty(),
            KeyCode::Esc => self.shows_lines = false,
            KeyCode::Char('s') => {
                self.status = match jobs.get(self.chosen).map(|shown| feeds.save(shown)) {
                    Some(Ok(folder)) => format!("Saved in {}", folder.display()),
                    Some(Err(error)) => format!("{error:#}"),
                    None => "There is no job to save.".into(),
                }
            }
            _ => {}
        }
        true
    }

    fn body(&self, height: usize) -> Vec<String> {
        let Some(frame) = &self.frame else {
            return vec!["Watching for the first steps...".into()];
        };
        if let Some(shown) = frame.jobs.get(self.chosen).filter(|_| self.shows_lines) {
            return text::hottest_lines(shown);
        }
        let hidden = (self.chosen + 1).saturating_sub((height / text::LINES_OF_A_JOB).max(1));
        let lines = text::jobs(frame, Some(self.chosen)).into_iter();
        (lines
            .skip(hidden * text::LINES_OF_A_JOB)
            .chain(text::remarks(frame)))
        .collect()
    }

    fn draw(&self) -> io::Result<()> {
        let (width, height) = terminal::size()?;
        let enter = if self.shows_lines {
            "back"
        } else {
            "hottest lines"
        };
        let keys =
            format!("profctl top   Up/Down: choose   Enter: {enter}   s: save a capture   q: quit");
        let body = self.body(usize::from(height).saturating_sub(2));
        let mut lines = [keys, printable(&self.status)].into_iter().chain(body);
        let mut out = stdout().lock();
        for row in 0..height {
            let line = shorten(&lines.next().unwrap_or_default(), usize::from(width).max(8));
            let is_bold = row == 0 || line.starts_with('>');
            let weight = if is_bold {
                Attribute::Bold
            } else {
                Attribute::Reset
            };
            queue!(
                out,
                cursor::MoveTo(0, row),
                Clear(ClearType::CurrentLine),
                SetAttribute(weight),
                Print(line)
            )?;
        }
        queue!(out, SetAttribute(Attribute::Reset))?;
        out.flush()
    }
}
