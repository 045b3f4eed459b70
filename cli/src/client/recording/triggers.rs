//! Gives each event that an armed session saves a folder of its own, with its capture and exports.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use profd_api::proto::{Finished, finished::Outcome};
use profd_capture::model::Event;
use profd_capture::proto::record::Kind;
use profd_capture::{Encoder, Error};

use super::{Ending, Options, Verdict, conclude};
use crate::results::{Directory, unwritable};
use crate::terminal::say;

pub struct TriggerFolders {
    /// The event that is being written.
    open: Option<(Directory, File, Encoder)>,
    count: u32,
    has_failed: bool,
}

fn folder(top: &Directory, number: u32) -> PathBuf {
    top.path.join(format!("trigger{number}"))
}

/// The folders of earlier events, from this number on.
fn earlier(top: &Directory, number: u32) -> impl Iterator<Item = PathBuf> {
    let all = (number..).map(|number| folder(top, number));
    all.take_while(|path| path.exists())
}

impl TriggerFolders {
    /// An event may be hours away, so this finds out now whether it could be written.
    pub fn new(top: &Directory, options: &Options) -> anyhow::Result<Self> {
        for path in earlier(top, 1) {
            Directory::at(path, options.force)?;
        }
        Ok(Self {
            open: None,
            count: 0,
            has_failed: false,
        })
    }

    pub fn write(
        &mut self,
        events: impl Iterator<Item = Result<Event, Error>>,
        top: &mut Directory,
        options: &Options,
        show: fn(&str),
    ) -> io::Result<()> {
        for event in events {
            let mut event = event.map_err(io::Error::other)?;
            match &mut event {
                Event::Record(Kind::Trigger(_)) => {
                    self.begin(top, options).map_err(io::Error::other)?
                }
                Event::Record(Kind::Step(step)) => step.cycle = 1,
                Event::Record(Kind::Window(window)) => window.cycle = 1,
                other => (other.place_mut().into_iter()).for_each(|place| place.cycle = 1),
            }
            let Some((_, file, encoder)) = &mut self.open else {
                continue;
            };
            encoder.push(&event);
            let is_last = matches!(event, Event::Record(Kind::End(_)));
            if is_last || encoder.is_full() {
                file.write_all(&encoder.flush())?;
            }
            if let Some((mut directory, file, _)) = self.open.take_if(|_| is_last) {
                file.sync_data()?;
                let whole = Ending::Finished(Finished {
                    outcome: Outcome::Whole.into(),
                    ..Finished::default()
                });
                self.has_failed |=
                    conclude(&mut directory, whole, true, options, show) == Verdict::Failed;
            }
        }
        Ok(())
    }

    fn begin(&mut self, top: &mut Directory, options: &Options) -> anyhow::Result<()> {
        self.count += 1;
        // Earlier results would pass for this session's.
        if self.count == 1 && options.force {
            for path in Vec::from_iter(earlier(top, 2)) {
                Directory::at(path.clone(), true)?.replace()?;
                let _ = std::fs::remove_dir(path);
            }
            top.replace()?;
        }
        let mut directory = Directory::at(folder(top, self.count), options.force)?;
        let file = directory.create_capture()?;
        self.open = Some((directory, file, Encoder::new()));
        Ok(())
    }

    pub fn conclude(
        self,
        ending: Ending,
        top: &Directory,
        options: &Options,
        show: fn(&str),
    ) -> Verdict {
        if let Some((mut directory, mut file, mut encoder)) = self.open {
            let cut_short = match file.write_all(&encoder.flush()) {
                Ok(()) => Ending::BrokeOff("only a part of the event had come".into()),
                Err(error) => Ending::WriteFailed(error),
            };
            conclude(&mut directory, cut_short, true, options, show);
        }
        match ending {
            Ending::Finished(end) if end.outcome() != Outcome::Whole => say(end.message),
            Ending::Finished(_) if self.has_failed => {}
            Ending::Finished(_) => return Verdict::Whole,
            Ending::BrokeOff(why) => say(format_args!("the recording broke off, as {why}")),
            Ending::WriteFailed(error) => say(unwritable(&top.path, &error)),
        }
        Verdict::Failed
    }
}
