//! How fast matrix products, convolutions and attention run on the GPU: an operator's arithmetic,
//! over the time of the work that it launched.

use std::cmp::Reverse;
use std::io;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use indexmap::IndexMap;
use itertools::Itertools;
use profd_capture::model::{Call, CallKind, Event, GpuOp, GpuWork};
use profd_frameworks::arithmetic::{self, Count, Counter, Gradient};
use profd_frameworks::peaks::Peaks;
use profd_frameworks::{KernelKind, Precision, kernels, operators};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::capture::Capture;
use crate::sorter::{Keyed, Sorter};
use crate::{Error, Selection};

/// Real operators nest far less deeply, and launch far less.
const MOST_OPEN: usize = 32;
const MOST_LAUNCHED: usize = 1 << 14;

#[derive(Clone, Copy, Default)]
pub struct Rate {
    flops: f64,
    ns: f64,
    /// What the device could have done in that time.
    peak_flops: f64,
    lacks_peak: bool,
}

impl Rate {
    fn add(&mut self, flops: f64, ns: u64, peak: Option<f64>) {
        self.flops += flops;
        self.ns += ns as f64;
        self.peak_flops += peak.unwrap_or(0.0) * ns as f64 / 1e9;
        self.lacks_peak |= peak.is_none();
    }

    pub fn flops_per_second(&self) -> Option<f64> {
        (self.flops > 0.0).then(|| self.flops * 1e9 / self.ns)
    }

    pub fn share_of_peak(&self) -> Option<f64> {
        (self.flops > 0.0 && !self.lacks_peak).then(|| self.flops / self.peak_flops)
    }
}

/// Only the calls whose arithmetic is known count, with their time.
#[derive(Default)]
pub struct Rates {
    pub kernels: FxHashMap<Arc<str>, Rate>,
    /// By name and shapes. An operator around a counted one, or inside it, has its rate too.
    pub operators: FxHashMap<(Arc<str>, Arc<str>), Rate>,
}

pub fn rates(selection: Selection<'_>) -> Result<Rates, Error> {
    let mut gatherer = RateGatherer::default();
    selection.each_event_with_gpu(|capture, event| gatherer.observe(capture, event))?;
    gatherer.finish()
}

#[derive(Default)]
pub struct RateGatherer {
    rates: Rates,
    /// With the address of its capture.
    current: (usize, Pass),
    failure: Option<io::Error>,
}

impl RateGatherer {
    /// The events must come one capture after another.
    pub fn observe(&mut self, capture: &Capture, event: &Event) {
        if capture.has_gpu_work && self.failure.is_none() {
            self.failure = self.try_observe(capture, event).err();
        }
    }

    fn try_observe(&mut self, capture: &Capture, event: &Event) -> io::Result<()> {
        let address = std::ptr::from_ref(capture).addr();
        if self.current.0 != address {
            let (_, pass) = std::mem::replace(&mut self.current, (address, Pass::default()));
            pass.add_to(&mut self.rates)?;
        }
        self.current.1.observe(capture, event)
    }

    pub fn finish(mut self) -> Result<Rates, Error> {
        let added = (self.failure).map_or_else(|| self.current.1.add_to(&mut self.rates), Err);
        added.map(|()| self.rates).map_err(Error::Temporary)
    }
}

/// A call into CUDA, or a piece of the work that it launched.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Launch {
    correlation: u64,
    /// The call's start, or the work's length.
    ns: u64,
    process: u32,
    is_work: u32,
    /// The call's thread, or the index of the `Work`.
    id: u64,
}

impl Keyed for Launch {
    type Key = (u32, u64, u32);
    fn key(&self) -> Self::Key {
        (self.process, self.correlation, self.is_work)
    }
}

/// A call of an operator or, with a `work_ns`, the moment at which work was launched.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Span {
    start_ns: u64,
    end_ns: u64,
    work_ns: u64,
    thread: u32,
    index: u32,
}

impl Keyed for Span {
    type Key = (u32, u64, Reverse<u64>);
    fn key(&self) -> Self::Key {
        (self.thread, self.start_ns, Reverse(self.end_ns))
    }
}

/// What a kernel's name and its device say.
struct Work {
    name: Arc<str>,
    kind: KernelKind,
    precision: Option<Precision>,
    gradient: Option<Gradient>,
    saves_arithmetic: bool,
    peaks: Option<&'static Peaks>,
}

impl Work {
    fn of(capture: &Capture, op: &GpuOp, kernel: Option<&Arc<str>>) -> Self {
        let name = kernel.cloned().unwrap_or_default();
        let device = capture.devices.get(&(op.process, op.device));
        Self {
            kind: kernel.map_or(KernelKind::Copy, |name| kernels::kind(name)),
            precision: kernels::precision(&name),
            gradient: Gradient::named_in(&name),
            saves_arithmetic: kernels::saves_arithmetic(&name),
            peaks: device.and_then(|device| Peaks::of(&device.name, device.multiprocessors)),
            name,
        }
    }

    fn peak(&self, of_operator: Option<Precision>) -> Option<f64> {
        let peaks = self.peaks?;
        // Where there is TF32, only the kernel can tell how floats were multiplied.
        let has_tf32 = peaks.flops_per_second(Precision::Tf32).is_some();
        let of_operator = of_operator.filter(|&one| one != Precision::Fp32 || !has_tf32);
        peaks.flops_per_second(self.precision.or(of_operator)?)
    }
}

struct Operator<'a> {
    call: &'a Call,
    count: Option<Count>,
    precision: Option<Precision>,
    gradient: Option<Gradient>,
}

/// A piece of work that a counted operator launched.
struct Launched<'a> {
    work: &'a Work,
    ns: u64,
    /// The operators that were open at its launch.
    around: Vec<&'a Operator<'a>>,
}

#[derive(Default)]
struct Pass {
    is_dense: FxHashMap<Arc<str>, bool>,
    /// One call for each name and arguments.
    operators: IndexMap<[Arc<str>; 4], Call, FxBuildHasher>,
    /// By kernel, process and device.
    work: IndexMap<(Option<Arc<str>>, u32, u32), Work, FxBuildHasher>,
    launches: Sorter<Launch>,
    spans: Sorter<Span>,
}

impl Pass {
    fn observe(&mut self, capture: &Capture, event: &Event) -> io::Result<()> {
        let (correlation, ns, id) = match event {
            Event::Call(call) if call.kind == CallKind::Operator => return self.operator(call),
            Event::ApiCall(call) => (call.correlation, call.start_ns, call.thread.into()),
            Event::GpuOp(op) => {
                let kernel = match &op.work {
                    GpuWork::Kernel { name, .. } => Some(name),
                    _ => None,
                };
                let entry = self.work.entry((kernel.cloned(), op.process, op.device));
                let index = entry.index() as u64;
                entry.or_insert_with(|| Work::of(capture, op, kernel));
                (op.correlation, op.end_ns - op.start_ns, index)
            }
            _ => return Ok(()),
        };
        let Some(process) = capture.owner(event).filter(|_| correlation != 0) else {
            return Ok(());
        };
        let is_work = matches!(event, Event::GpuOp(_)).into();
        self.launches.push(Launch {
            correlation,
            ns,
            process,
            is_work,
            id,
        })
    }

    fn operator(&mut self, call: &Call) -> io::Result<()> {
        let is_dense =
            |name: &Arc<str>| operators::is_dense(name) || arithmetic::formula(name).is_some();
        if !*self
            .is_dense
            .entry(call.name.clone())
            .or_insert_with_key(is_dense)
        {
            return Ok(());
        }
        let entry = self
            .operators
            .entry([&call.name, &call.shapes, &call.types, &call.values].map(Arc::clone));
        let index = entry.index() as u32;
        entry.or_insert_with(|| call.clone());
        self.spans.push(Span {
            start_ns: call.start_ns,
            end_ns: call.end_ns,
            work_ns: 0,
            thread: call.thread,
            index,
        })
    }

    fn add_to(mut self, rates: &mut Rates) -> io::Result<()> {
        let counter = Counter::new(self.operators.values());
        let operators = Vec::from_iter(self.operators.values().map(|call| Operator {
            call,
            count: counter.count(call),
            precision: arithmetic::precision(call),
            gradient: Gradient::named_in(&call.name),
        }));
        if operators.iter().all(|operator| operator.count.is_none()) {
            return Ok(());
        }
        place_work(self.launches, &mut self.spans)?;
        let mut spans = self.spans.finish()?;
        let mut open = Vec::<(Span, Vec<Launched<'_>>)>::new();
        loop {
            let next = spans.pop()?;
            let is_over = |span: &Span| {
                next.is_none_or(|next| next.thread != span.thread || span.end_ns <= next.start_ns)
            };
            while let Some((span, launched)) = open.pop_if(|(span, _)| is_over(span)) {
                rates.add(&operators[span.index as usize], &launched);
            }
            let Some(span) = next else { return Ok(()) };
            if span.work_ns == 0 {
                open.extend((open.len() < MOST_OPEN).then_some((span, Vec::new())));
                continue;
            }
            let around =
                Vec::from_iter(open.iter().map(|(span, _)| &operators[span.index as usize]));
            if let Some(at) = around.iter().rposition(|one| one.count.is_some())
                && open[at].1.len() < MOST_LAUNCHED
            {
                let (work, ns) = (&self.work[span.index as usize], span.work_ns);
                open[at].1.push(Launched { work, ns, around });
            }
        }
    }
}

/// Gives each piece of work a span at the start of its launch.
fn place_work(launches: Sorter<Launch>, spans: &mut Sorter<Span>) -> io::Result<()> {
    let (mut launches, mut last_call) = (launches.finish()?, None::<Launch>);
    while let Some(row) = launches.pop()? {
        let is_own =
            |call: &Launch| (call.process, call.correlation) == (row.process, row.correlation);
        if row.is_work == 0 {
            last_call = Some(row);
        } else if let Some(call) = last_call.filter(|call| is_own(call) && row.ns > 0) {
            spans.push(Span {
                start_ns: call.ns,
                end_ns: call.ns,
                work_ns: row.ns,
                thread: call.id as u32,
                index: row.id as u32,
            })?;
        }
    }
    Ok(())
}

impl Rates {
    fn add(&mut self, operator: &Operator<'_>, launched: &[Launched<'_>]) {
        let shares = operator.count.filter(|_| launched.len() < MOST_LAUNCHED);
        let Some(shares) = shares.and_then(|count| share_out(count, launched)) else {
            return;
        };
        let computing = launched
            .iter()
            .zip(&shares)
            .filter(|(_, flops)| **flops > 0.0);
        let longest = computing.map(|(one, _)| one).max_by_key(|one| one.ns);
        // A rate that counts operations which were never done cannot be held against the peak.
        let is_direct = !launched.iter().any(|one| one.work.saves_arithmetic);
        let peak_of = |one: &Launched<'_>| one.work.peak(operator.precision).filter(|_| is_direct);
        let peak = longest.and_then(peak_of);
        for (one, flops) in launched.iter().zip(shares) {
            if flops > 0.0 {
                let rate = self.kernels.entry(one.work.name.clone()).or_default();
                rate.add(flops, one.ns, peak_of(one).or(peak));
            }
            let rows = one
                .around
                .iter()
                .map(|around| (around.call.name.clone(), around.call.shapes.clone()));
            for row in rows.unique() {
                self.operators
                    .entry(row)
                    .or_default()
                    .add(flops, one.ns, peak);
            }
        }
    }
}

/// The operations of each piece of work. The kernels that do the arithmetic share it by their time,
/// and those that copy, convert or add a bias get none.
fn share_out(count: Count, launched: &[Launched<'_>]) -> Option<Vec<f64>> {
    use KernelKind::{Attention, Convolution, Matmul, Other};
    let is_dense = |one: &Launched<'_>| matches!(one.work.kind, Matmul | Convolution | Attention);
    let has_dense = launched.iter().any(is_dense);
    let computes = |one: &&Launched<'_>| is_dense(one) || !has_dense && one.work.kind == Other;
    let computing = Vec::from_iter(launched.iter().filter(computes));
    let gradient = |one: &Launched<'_>| {
        one.work
            .gradient
            .or_else(|| one.around.iter().find_map(|around| around.gradient))
    };
    let (flops, is_for_each_gradient) = match count {
        Count::Flops(flops) => (flops, false),
        Count::Attention { whole, causal } => {
            let is_causal = computing
                .iter()
                .find_map(|one| kernels::is_causal(&one.work.name))?;
            (if is_causal { causal? } else { whole }, false)
        }
        Count::Gradients { each, .. } if computing.iter().all(|one| gradient(one).is_some()) => {
            (each, true)
        }
        Count::Gradients { each, wanted } => (
            each * wanted.or((computing.len() == 1).then_some(1))? as f64,
            false,
        ),
    };
    let time_of = |wanted: Option<Gradient>| -> f64 {
        let sharing = computing
            .iter()
            .filter(|one| !is_for_each_gradient || gradient(one) == wanted);
        sharing.map(|one| one.ns as f64).sum()
    };
    let [input_ns, rest_ns] = [Gradient::Input, Gradient::Weight].map(|one| time_of(Some(one)));
    let share = |one: &Launched<'_>| match gradient(one) {
        _ if !computes(&one) => 0.0,
        Some(Gradient::Input) => flops * one.ns as f64 / input_ns,
        _ => flops * one.ns as f64 / rest_ns,
    };
    (!computing.is_empty()).then(|| launched.iter().map(share).collect())
}
