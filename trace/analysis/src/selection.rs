//! The part of a recording that a report covers.

use itertools::Itertools;
use profd_capture::model::{Event, Request};
use profd_capture::proto::Step;
use profd_capture::{CounterTotals, names};

use crate::aggregates::{Aggregates, Pooling};
use crate::capture::Capture;
use crate::{Error, Recording};

#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub recording: &'a Recording,
    pub step: Option<u64>,
}

impl<'a> Selection<'a> {
    /// All of the recording, or the steps that have one number.
    pub fn new(recording: &'a Recording, step: Option<u64>) -> Result<Self, Error> {
        let selection = Self { recording, step };
        let Some(step) = step.filter(|_| selection.steps().next().is_none()) else {
            return Ok(selection);
        };
        let all = selection.captures().flat_map(|one| one.steps.values());
        let kept = names::number_ranges(all.map(|step| step.number));
        let kept = if kept.is_empty() { "none".into() } else { kept };
        Err(Error::NoSuchStep { step, kept })
    }

    /// Shows `see` each selected event, in the order of the files.
    pub fn for_each(self, mut see: impl FnMut(&Capture, &Event)) -> Result<(), Error> {
        for capture in self.captures() {
            for event in self.events(capture)? {
                see(capture, &event?);
            }
        }
        Ok(())
    }

    pub fn counters(self) -> CounterTotals {
        let mut sums = CounterTotals::default();
        for (name, total) in self.captures().flat_map(|one| one.counters.iter()) {
            sums.add(name, total);
        }
        sums
    }

    /// `also` sees each event that is selected.
    pub fn aggregates(
        self,
        also: &mut dyn FnMut(&Capture, &Event),
    ) -> Result<Aggregates<'a>, Error> {
        let pooling = self.step.map_or(Pooling::OutliersApart, Pooling::OneStep);
        Aggregates::of(self.recording, pooling, &mut |capture, place, event| {
            if self.step.is_none() || self.step == capture.step_at(place).map(|step| step.number) {
                also(capture, event);
            }
        })
    }

    pub fn events(
        self,
        capture: &Capture,
    ) -> Result<impl Iterator<Item = Result<Event, Error>>, Error> {
        let wanted = self.step;
        let is_wanted = move |place| {
            wanted.is_none() || wanted == capture.step_at(place).map(|step| step.number)
        };
        Ok(capture.events()?.filter_map(move |event| match event {
            Ok((place, event)) => is_wanted(place).then_some(Ok(event)),
            Err(error) => Some(Err(error)),
        }))
    }

    /// Shows `see` the events of the captures that have GPU work.
    pub fn each_event_with_gpu(self, mut see: impl FnMut(&Capture, &Event)) -> Result<(), Error> {
        for capture in self.captures().filter(|capture| capture.has_gpu_work) {
            for event in self.events(capture)? {
                see(capture, &event?);
            }
        }
        Ok(())
    }

    /// The lengths of the steps that are not partial, shortest first.
    pub fn whole_steps_ns(self) -> Vec<u64> {
        let whole = self.steps().filter(|(_, step)| !step.partial);
        whole.map(|(_, step)| step.ns()).sorted().collect()
    }

    pub fn median_step_ns(self) -> Option<u64> {
        let lengths = self.whole_steps_ns();
        let upper = lengths.get(lengths.len() / 2)?;
        Some(upper.midpoint(lengths[(lengths.len() - 1) / 2]))
    }

    /// Those that began in the selected steps.
    pub fn has_request(self, request: &Request) -> bool {
        self.step.is_none() || self.step == request.place.step.map(|step| step.number)
    }

    /// Those that are not partial.
    pub fn whole_requests(self) -> impl Iterator<Item = &'a Request> {
        let all = self.captures().flat_map(|capture| &capture.requests);
        all.filter(move |request| !request.is_partial && self.has_request(request))
    }

    pub fn captures(self) -> impl Iterator<Item = &'a Capture> {
        self.recording.captures.iter()
    }

    pub fn steps(self) -> impl Iterator<Item = (&'a Capture, &'a Step)> {
        self.captures()
            .flat_map(|capture| capture.steps.values().map(move |step| (capture, step)))
            .filter(move |(_, step)| self.step.is_none_or(|number| number == step.number))
    }
}
