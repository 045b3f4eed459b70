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
    pub unless: &'static [&'static str],
    /// A thread has four watchpoints. A request takes two of them, and any other function one.
    pub functions: &'static [ServerFunction],
}

impl Server {
    pub fn has_steps(&self) -> bool {
        (self.functions.iter()).any(|one| matches!(one.role, Role::Step(..)))
    }

    /// Whether it is a library, which a job that trains may call too.
    pub fn is_library(&self) -> bool {
        let mut roles = self.functions.iter().map(|one| &one.role);
        self.when.is_empty() && roles.any(|role| matches!(role, Role::Request(_)))
    }
}

pub struct ServerFunction {
    pub module: &'static str,
    /// Such as `Scheduler.schedule`. Decorators are looked through.
    pub name: &'static str,
    pub role: Role,
}

pub const fn function(module: &'static str, name: &'static str, role: Role) -> ServerFunction {
    ServerFunction { module, name, role }
}

pub enum Role {
    /// With what names the request, from the method's `self`.
    Request(Option<ReadName>),
    /// It starts a step. With what reads its batch, from the method's first argument.
    Step(MarkerKind, Option<ReadBatch>),
    /// It is called once in each step, with the batch.
    Batch(ReadBatch),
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
}
