//! Why a step is slow: runs every analysis, and makes one list of their findings.

use crate::aggregates::{Aggregates, Pooling};
use crate::analyses::{ANALYSES, communication};
use crate::findings::blocking_time::BlockingTime;
use crate::findings::{Finding, doubts, merge, settle};
use crate::hangs::{Hang, Verdict};
use crate::recording::Mark;
use crate::replay::Model;
use crate::{Error, Recording};

/// A finding that costs up to this many times as much as another in its function is about the same time.
const SAME_TIME: f64 = 1.3;

pub struct Diagnosis {
    /// By their gains, largest first. Their costs add up to a step at most.
    pub findings: Vec<Finding>,
    /// Costs that overlap those, or that hide behind other work.
    pub concurrent: Vec<Finding>,
    /// Why the findings are only tentative.
    pub doubts: Vec<String>,
}

impl Diagnosis {
    /// Where the findings show on a timeline.
    pub fn marks(&self) -> Vec<Mark> {
        let findings = (1..).zip(&self.findings);
        (findings.flat_map(|(number, finding)| finding.marks(number))).collect()
    }

    /// In a job that is stuck, the time goes to waiting for the culprit, and advice on that would mislead.
    pub(crate) fn yield_to(&mut self, hangs: &[Hang]) {
        if hangs.iter().any(|hang| hang.holds_job) {
            self.findings.clear();
            self.concurrent.clear();
            self.doubts.clear();
        }
    }

    pub fn of(aggregates: &Aggregates<'_>) -> Result<Self, Error> {
        Ok(Self::with_model(aggregates)?.0)
    }

    /// Also gives the model that the gains come from, which takes a pass over the events to build.
    pub(crate) fn with_model<'a>(
        aggregates: &'a Aggregates<'a>,
    ) -> Result<(Self, Model<'a>), Error> {
        let blocking_times = BlockingTime::all(aggregates);
        let mut proposed = Vec::new();
        for (index, blocking) in blocking_times.iter().enumerate() {
            let mut findings = Vec::new();
            for analysis in ANALYSES {
                analysis.examine_process(blocking, &mut findings);
            }
            proposed.extend(findings.into_iter().map(|finding| (index, finding)));
        }
        let on_slow_link = aggregates
            .slow_link
            .iter()
            .flat_map(|link| link.steppers.iter().take(2));
        let costliest = proposed
            .iter()
            .max_by(|a, b| a.1.step_ns.total_cmp(&b.1.step_ns));
        let wanted = Vec::from_iter(on_slow_link.copied().chain(costliest.map(|one| one.0)));
        let model = Model::of(aggregates, &wanted, &communication::patterns())?;
        for analysis in ANALYSES {
            proposed.extend(analysis.examine_job(&model, &blocking_times));
        }
        let (mut findings, mut concurrent) = merge::merge(
            &model,
            &blocking_times,
            settle::settle(&blocking_times, proposed),
        );
        for analysis in ANALYSES {
            for finding in analysis.examine_server(aggregates, &blocking_times) {
                // A mean request's share of the same time says nothing more.
                findings.retain(|other| {
                    other.function != finding.function
                        || !other.is_about_a_line()
                        || other.cost().total_ns() > SAME_TIME * finding.cost().total_ns()
                });
                let at = findings.partition_point(|other| other.gain.ns >= finding.gain.ns);
                findings.insert(at, finding);
            }
        }
        findings.truncate(merge::MAX_FINDINGS);
        let doubts = doubts::doubts(&blocking_times);
        for finding in findings.iter_mut().chain(&mut concurrent) {
            finding.is_tentative |= !doubts.is_empty();
        }
        let diagnosis = Self {
            findings,
            concurrent,
            doubts,
        };
        Ok((diagnosis, model))
    }
}

/// Where the findings of the whole recording show on a timeline. They are worked out once.
pub fn marks(recording: &Recording) -> Result<&[Mark], Error> {
    if let Some(marks) = recording.marks.get() {
        return Ok(marks);
    }
    let aggregates = Aggregates::of(recording, Pooling::OutliersApart, &mut |_, _, _| {})?;
    let mut diagnosis = Diagnosis::of(&aggregates)?;
    diagnosis.yield_to(&Verdict::of(recording).into_findings());
    let marks = diagnosis.marks();
    Ok(recording.marks.get_or_init(|| marks))
}
