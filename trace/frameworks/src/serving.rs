//! How a framework says where its requests and its model's steps show, if it serves from Python.

use profd_capture::model::BatchPhase;

use crate::steps::MarkerKind;

/// The modules of libraries that train. A model that generates under one of them serves nobody.
pub const TRAINERS: &[&str] = &[
    "transformers.trainer",
    "trl",
    "verl",
    "deepspeed",
    "lightning",
    "pytorch_lightning",
];

/// It fits a process that has imported one of its functions.
pub struct Server {
    /// The process must also have one of these modules, unless there are none.
    pub when: &'static [&'static str],
    /// It is no server in a job that has one of [`TRAINERS`].
    pub helps_trainers: bool,
    /// A thread has four watchpoints. A request takes two of them, and any other function one.
    pub functions: &'static [ServerFunction],
}

impl Server {
    pub fn has_steps(&self) -> bool {
        (self.functions.iter()).any(|one| matches!(one.role, Role::Step(..) | Role::Pass))
    }

    /// Whether it is a library, which a job that trains may call too.
    pub fn is_library(&self) -> bool {
        self.when.is_empty() && self.functions.iter().any(ServerFunction::is_request)
    }
}

pub struct ServerFunction {
    pub module: &'static str,
    /// Such as `Scheduler.schedule`. Decorators are looked through.
    pub name: &'static str,
    pub role: Role,
}

impl ServerFunction {
    pub fn is_request(&self) -> bool {
        matches!(self.role, Role::Request(_))
    }
}

pub const fn function(module: &'static str, name: &'static str, role: Role) -> ServerFunction {
    ServerFunction { module, name, role }
}

pub enum Role {
    /// With what names the request, from the method's `self`.
    Request(Option<ReadName>),
    /// It starts a step. With what reads its batch, from the method's first argument.
    Step(MarkerKind, Option<ReadBatch>),
    /// It starts a forward pass for the request on its thread. Its first argument is a tensor of the
    /// tokens so far, with a row for each sequence.
    Pass,
    /// It is called once in each step, with the batch.
    Batch(ReadBatch),
}

/// A request's first pass reads its prompts.
pub fn first_pass(objects: &dyn Objects, tokens: u64) -> Option<(BatchPhase, u64)> {
    let (rows, columns) = objects.matrix(tokens)?;
    Some((BatchPhase::Prefill, rows * columns))
}

/// Each later one adds a token to each sequence.
pub fn later_pass(objects: &dyn Objects, tokens: u64) -> Option<(BatchPhase, u64)> {
    Some((BatchPhase::Decode, objects.matrix(tokens)?.0))
}

pub type ReadName = fn(&dyn Objects, u64) -> Option<String>;
/// Gives the phase and the number of tokens.
pub type ReadBatch = fn(&dyn Objects, u64) -> Option<(BatchPhase, u64)>;

/// A running job's Python objects, by their addresses. Each answer is None unless the type fits.
pub trait Objects {
    fn attribute(&self, object: u64, name: &str) -> Option<u64>;
    fn text(&self, object: u64) -> Option<String>;
    fn count(&self, object: u64) -> Option<u64>;
    /// The length of a list.
    fn length(&self, list: u64) -> Option<u64>;
    fn values(&self, dict: u64) -> Option<Vec<u64>>;
    /// The rows and columns of a PyTorch tensor that has two dimensions.
    fn matrix(&self, tensor: u64) -> Option<(u64, u64)>;
}
