//! What a job's memory is made of, what makes it grow, and why the job ran out of it.
//!
//! [`blocks`] pairs allocations with their releases, and [`peaks`] replays those in order of time. Both
//! sort on disk, so the memory of a report does not grow with the number of allocations.

pub mod blocks;
mod copying;
mod evidence;
mod family;
mod finding;
mod growth;
mod holder;
mod levels;
pub mod peaks;
mod refusals;
mod sampled_pages;
pub mod sweep;

use profd_capture::model::{Event, Metric};

use self::blocks::{Origins, Pairing};
use self::copying::Copying;
pub use self::family::ending;
pub use self::finding::{MemoryFinding, OUT_OF_MEMORY};
use self::growth::Growths;
pub use self::holder::Holder;
use self::levels::Levels;
use self::peaks::{Chart, Peak, Peaks, Space};
use crate::capture::Capture;
use crate::{Error, Selection};

pub struct Memory<'a> {
    pub origins: Origins<'a>,
    /// The highest of each space of each process and its workers, largest first.
    pub peaks: Vec<Peak<'a>>,
    pub charts: Vec<Chart<'a>>,
    /// Those of [`OUT_OF_MEMORY`] come first.
    pub findings: Vec<MemoryFinding>,
}

/// Takes a selection's events, so that a caller who reads them anyway needs no second pass.
pub struct Gatherer<'a> {
    selection: Selection<'a>,
    pairing: Pairing<'a>,
    levels: Levels<'a>,
    peaks: Peaks<'a>,
}

impl<'a> Gatherer<'a> {
    pub fn new(selection: Selection<'a>) -> Self {
        Self {
            selection,
            pairing: Pairing::new(selection),
            levels: Levels::default(),
            peaks: Peaks::default(),
        }
    }

    pub fn observe(&mut self, capture: &Capture, event: &Event) {
        let is_of_memory = match event {
            Event::Reading(reading) => {
                matches!(reading.metric, Metric::Memory(_) | Metric::Gpu(..))
            }
            _ => matches!(event, Event::Allocation(_)),
        };
        if is_of_memory && let Some(capture) = self.selection.recording.own(capture) {
            self.pairing.observe(capture, event);
            if let Some(envelope) = self.levels.observe(capture, event) {
                self.peaks.envelope(envelope);
            }
        }
    }

    /// Only the charts, each with at most `points`.
    pub fn charts(mut self, points: usize) -> Result<Vec<Chart<'a>>, Error> {
        let origins = self
            .pairing
            .finish(|origins, block| self.peaks.block(origins, block))?;
        Ok(self.peaks.finish(&origins, points)?.1)
    }

    /// Each chart has at most `points`. With 0 there are none.
    pub fn finish(mut self, points: usize) -> Result<Memory<'a>, Error> {
        let (mut growths, mut copying) = (Growths::of(&self.levels), Copying::default());
        let origins = self.pairing.finish(|origins, block| {
            growths.observe(origins, block);
            copying.observe(origins, block);
            self.peaks.block(origins, block);
        })?;
        let (peaks, charts) = self.peaks.finish(&origins, points)?;
        let mut findings = Vec::new();
        if self.selection.step.is_none() {
            let growing = growths.findings(self.selection, &self.levels);
            let mut slower = copying.findings(&self.levels);
            slower.extend(growing);
            findings = refusals::findings(self.selection, &origins, &peaks, &slower);
            findings.append(&mut slower);
        }
        Ok(Memory {
            origins,
            peaks,
            charts,
            findings,
        })
    }
}

impl<'a> Memory<'a> {
    pub fn of(selection: Selection<'a>, points: usize) -> Result<Self, Error> {
        let mut gatherer = Gatherer::new(selection);
        for capture in selection.captures().filter(|capture| capture.has_memory) {
            for event in selection.events(capture)? {
                gatherer.observe(capture, &event?);
            }
        }
        gatherer.finish(points)
    }

    /// The peak of tensors that matters most: a GPU's if there is one.
    pub fn main_peak(&self) -> Option<&Peak<'a>> {
        let of = |is_on_gpu| {
            let is_it = move |space| matches!(space, Space::Tensors(device) if device.is_some() == is_on_gpu);
            self.peaks.iter().find(move |peak| is_it(peak.space))
        };
        of(true).or_else(|| of(false))
    }

    /// The peaks that say best what memory is made of, none of which counts what another does. Tensors
    /// lie in what CUDA and the kernel have handed out, so those count only where no tensor is known.
    pub fn best_peaks(&self) -> impl Iterator<Item = &Peak<'a>> {
        let has = |space| {
            self.peaks
                .iter()
                .any(|peak| peak.space == space && peak.bytes > 0)
        };
        self.peaks.iter().filter(move |peak| match peak.space {
            _ if peak.bytes == 0 => false,
            Space::Tensors(_) => true,
            Space::Cuda(device) => device.is_none() || !has(Space::Tensors(device)),
            Space::Pages => !has(Space::Tensors(None)),
        })
    }
}
