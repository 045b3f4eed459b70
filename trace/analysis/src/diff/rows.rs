//! The rows of a comparison.

use profd_frameworks::cause::Phase;

/// In the order of [`Phase::ALL`].
pub type ByPhase = [f64; Phase::ALL.len()];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Step,
    /// A percentile of the requests' lengths.
    Latency,
    Function,
    Wait,
    Operator,
    Kernel,
    /// Time of the loop's thread.
    Phase,
    /// The GPU work that a phase launches.
    GpuPhase,
    /// The layers of one pattern, without those inside them: their CPU time, and their GPU work.
    Layer,
    GpuLayer,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Slower,
    Faster,
    Noise,
    TooLittleEvidence,
}

pub struct Change {
    pub kind: Kind,
    pub name: String,
    pub before_ns: f64,
    pub after_ns: f64,
    /// The least change that would count.
    pub noise_ns: f64,
    /// The change that the verdict is on. For a step within its noise, it is only the part that
    /// real changes of functions, operators or kernels explain.
    pub judged_ns: f64,
    pub verdict: Verdict,
    pub is_sampled: bool,
    /// The phase whose own row says what this one does.
    pub within: Option<&'static str>,
    /// Its change in each phase.
    pub(super) by_phase: ByPhase,
    /// The two sources of `noise_ns`: how the batches scatter, and the share by which runs drift.
    pub(super) scatter_ns: f64,
    pub(super) drift: f64,
}

impl Change {
    pub fn ns(&self) -> f64 {
        self.after_ns - self.before_ns
    }

    pub fn is_real(&self) -> bool {
        self.verdict < Verdict::Noise
    }

    pub(super) fn judge(&mut self) {
        self.verdict = match self.judged_ns {
            ns if ns.abs() <= self.noise_ns => Verdict::Noise,
            ns if ns > 0.0 => Verdict::Slower,
            _ => Verdict::Faster,
        };
    }
}
