//! Sorts the model's tasks into pieces that look alike, and says which of those show some signs.

use std::collections::BTreeSet;

use profd_capture::proto::Device;
use profd_frameworks::cause::Phase;
use profd_frameworks::known::pytorch;
use profd_frameworks::peaks::Peaks;
use profd_frameworks::waste::{Sign, Signs};
use profd_frameworks::{Globs, KernelKind, Precision, kernels};

use crate::IndexSet;
use crate::replay::{Model, Role, Task};
use crate::site::{Line, Site, SiteId};

/// The rate of float32, as a share of the tensor cores', on a GPU whose peaks are not known. No
/// known GPU has a lower one.
const LEAST_FLOAT32_RATE: f64 = 1.0 / 16.0;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Piece {
    site: SiteId,
    /// For GPU work, an index of the model's names.
    name: Option<u32>,
    has_small_grid: bool,
}

pub struct Pieces<'a> {
    pub model: &'a Model<'a>,
    pieces: IndexSet<Piece>,
    /// For each task, the index of its piece. None for one that only follows other tasks.
    of_tasks: Vec<Option<u32>>,
    /// For each of the model's names, unless it is that of a copy.
    kernels: Vec<Option<(KernelKind, Option<Precision>)>>,
    /// The nodes of the backward pass.
    nodes: BTreeSet<&'a str>,
    has_gpu: bool,
    device: Option<&'a Device>,
}

impl<'a> Pieces<'a> {
    pub fn of(model: &'a Model<'a>) -> Self {
        let mut pieces = IndexSet::default();
        let of_tasks = Vec::from_iter(model.graph.tasks.iter().map(|task| {
            let is_of_step =
                || model.is_of_loop(task) || model.sites[task.label.site].phase == Phase::Backward;
            let name = match task.role {
                // A logger's thread that has nothing to do wastes nothing.
                Role::Sleep | Role::Wait if !is_of_step() => return None,
                Role::Work | Role::Transfer => Some(task.name),
                Role::Run | Role::Sleep | Role::Wait | Role::Sync | Role::Collective => None,
                Role::Instant | Role::Ready | Role::Gil | Role::HandOff | Role::Delay => {
                    return None;
                }
            };
            let piece = Piece {
                site: task.label.site,
                name,
                has_small_grid: task.spread <= 0.5,
            };
            Some(pieces.insert_full(piece).0 as u32)
        }));
        let kernels = model.names.iter().map(|name| {
            let is_copy = name.starts_with("Memcpy ") || name.starts_with("Memset ");
            (!is_copy).then(|| (kernels::kind(name), kernels::precision(name)))
        });
        let steppers =
            || (model.members.iter()).map(|one| &model.aggregates.steppers[one.window.stepper]);
        Self {
            model,
            pieces,
            of_tasks,
            kernels: kernels.collect(),
            nodes: model
                .sites
                .all()
                .filter_map(|site| site.node.as_deref())
                .collect(),
            has_gpu: steppers().any(|one| one.devices.iter().any(|device| device.is_in_use)),
            device: steppers().find_map(|one| one.capture.devices.values().next()),
        }
    }

    /// Each task, with the index of its piece.
    pub fn tasks(&self) -> impl Iterator<Item = (&'a Task, Option<usize>)> {
        let indices = self
            .of_tasks
            .iter()
            .map(|index| index.map(|index| index as usize));
        self.model.graph.tasks.iter().zip(indices)
    }

    /// For each piece, whether it shows all of the signs.
    pub fn showing(&self, signs: Signs) -> Vec<bool> {
        let tests = Vec::from_iter(signs.iter().map(|sign| (sign, Globs::new(patterns(sign)))));
        let shows = |piece| {
            tests
                .iter()
                .all(|(sign, globs)| self.shows(piece, sign, globs))
        };
        self.pieces.iter().map(shows).collect()
    }

    pub fn any(&self, signs: Signs) -> bool {
        self.showing(signs).contains(&true)
    }

    /// The time of arithmetic in a type, as a share of its time in float32.
    pub fn time_at_peak_of(&self, precision: Precision) -> f32 {
        let peaks = self.device.and_then(|one| Peaks::of(&one.name, 0));
        let peak = |precision| peaks?.flops_per_second(precision);
        let known = peak(Precision::Fp32).zip(peak(precision));
        known.map_or(LEAST_FLOAT32_RATE, |(slow, fast)| slow / fast) as f32
    }

    fn shows(&self, piece: &Piece, sign: &Sign, globs: &Globs) -> bool {
        let site = &self.model.sites[piece.site];
        let kernel = piece.name.and_then(|name| self.kernels[name as usize]);
        let is_named = |line: &Line| globs.matches(line.bare_function());
        match *sign {
            Sign::Under(tag) => site.tags.contains(tag),
            Sign::In(phases) => phases.contains(&site.phase),
            Sign::Does(cause) => site.cause == cause,
            Sign::Recomputes => site.recomputes(),
            Sign::Operator(_) => site
                .operators
                .first()
                .is_some_and(|name| globs.matches(name)),
            Sign::Function(_) => {
                site.is_users && site.line.iter().chain(&site.caller).any(is_named)
            }
            Sign::Node(_) => site.node.as_ref().is_some_and(|name| globs.matches(name)),
            Sign::Label(_) => site.label.as_ref().is_some_and(|name| globs.matches(name)),
            Sign::OutsideModel => is_outside_model(site),
            Sign::Aside => self.is_aside(site),
            Sign::ByHand => site.is_users && site.inner.is_none(),
            Sign::HasGpu => self.has_gpu,
            Sign::HasTensorCores(precision) => self
                .device
                .is_some_and(|one| has_tensor_cores(one, precision)),
            Sign::OnThread => piece.name.is_none(),
            Sign::Kernel(_) => piece
                .name
                .is_some_and(|name| globs.matches(&self.model.names[name as usize])),
            Sign::Kind(kinds) => kernel.is_some_and(|(kind, _)| kinds.contains(&kind)),
            Sign::ComputesIn(wanted) => {
                kernel.is_some_and(|(_, precision)| precision == Some(wanted))
            }
            Sign::SmallGrid => piece.has_small_grid,
            Sign::Not(sign) => !self.shows(piece, sign, globs),
        }
    }

    fn is_aside(&self, site: &Site) -> bool {
        let has_gradient = |name: &str| self.nodes.iter().any(|node| pytorch::makes(name, node));
        is_outside_model(site) && !site.operators.iter().any(|name| has_gradient(name))
    }
}

fn is_outside_model(site: &Site) -> bool {
    matches!(site.phase, Phase::Forward | Phase::Other)
        // A metric can be a module too.
        && (!site.is_in_model || site.tags.contains("metrics"))
        && !site.scopes.iter().any(|scope| scope.phase == Phase::Evaluation)
}

fn patterns(sign: &Sign) -> &'static [&'static str] {
    match *sign {
        Sign::Operator(patterns)
        | Sign::Node(patterns)
        | Sign::Function(patterns)
        | Sign::Label(patterns)
        | Sign::Kernel(patterns) => patterns,
        Sign::Not(sign) => patterns(sign),
        _ => &[],
    }
}

/// Volta brought those for float16, and Ampere those for TF32. AMD numbers its GPUs otherwise.
fn has_tensor_cores(device: &Device, precision: Precision) -> bool {
    let least = if precision == Precision::Half { 7 } else { 8 };
    device.compute_major >= least && !["GTX", "AMD"].iter().any(|word| device.name.contains(word))
}
