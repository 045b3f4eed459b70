//! One tree of frames for all of a metric's flame graphs, cut down to a bounded size.

use std::collections::BTreeMap;

use profd_analysis::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Value, json};

use super::labels::{Label, Labels};

pub const ROOT: usize = 0;
/// What the frames and their names may add to the page, and about what one frame does.
const MAX_BYTES: usize = 900_000;
const NODE_BYTES: usize = 12;
/// How many stacks the whole recording's graph may have, and the steps' graphs together.
const MAX_STACKS: usize = 20_000;
const MAX_STEP_STACKS: usize = 36_000;

/// Nanoseconds by node.
type Times = FxHashMap<usize, f64>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Node {
    parent: usize,
    label: usize,
    folds: bool,
}

pub struct Tree {
    /// A parent comes before its children.
    nodes: IndexSet<Node>,
    labels: Labels,
    /// The time of the stacks that end at each node, by step. `None` has all of the recording.
    graphs: BTreeMap<Option<u64>, Times>,
}

impl Tree {
    pub fn new() -> Self {
        let mut labels = Labels::default();
        let root = Node {
            parent: usize::MAX,
            label: labels.id(Label::new("native", "all")),
            folds: false,
        };
        Self {
            nodes: IndexSet::from_iter([root]),
            labels,
            graphs: BTreeMap::new(),
        }
    }

    pub fn label(&mut self, label: Label) -> usize {
        self.labels.id(label)
    }

    pub fn child(&mut self, parent: usize, label: usize, folds: bool) -> usize {
        self.nodes
            .insert_full(Node {
                parent,
                label,
                folds,
            })
            .0
    }

    /// Counts a stack in the whole recording and, if given, in a step.
    pub fn add(&mut self, leaf: usize, step: Option<u64>, ns: u64) {
        for graph in [None].into_iter().chain(step.map(Some)).filter(|_| ns > 0) {
            *self
                .graphs
                .entry(graph)
                .or_default()
                .entry(leaf)
                .or_default() += ns as f64;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.graphs.is_empty()
    }

    /// The node and its ancestors.
    fn line(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |&at| {
            (at != ROOT).then(|| self.nodes[at].parent)
        })
    }

    /// With the time of all that each node calls.
    fn totals(&self, own: &Times) -> Times {
        let mut open = BTreeMap::from_iter(own.iter().map(|(&node, &ns)| (node, ns)));
        let mut totals = Times::default();
        while let Some((node, ns)) = open.pop_last() {
            totals.insert(node, ns);
            if node != ROOT {
                *open.entry(self.nodes[node].parent).or_default() += ns;
            }
        }
        totals
    }

    /// The nodes that fit, with their ancestors: those that are widest in any graph. A frame of a
    /// single step needs to be wider, as it is looked at less.
    fn widest(&self) -> IndexSet<usize> {
        let mut widths = vec![0.0f64; self.nodes.len()];
        for (step, own) in &self.graphs {
            let totals = self.totals(own);
            let whole_ns = totals[&ROOT] * step.map_or(1.0, |_| self.graphs.len() as f64).sqrt();
            for (node, ns) in totals {
                widths[node] = widths[node].max(ns / whole_ns);
            }
        }
        let mut order = Vec::from_iter((0..widths.len()).filter(|&node| widths[node] > 0.0));
        order.sort_by(|&a, &b| widths[b].total_cmp(&widths[a]));
        let (mut bytes, mut named) = (0, FxHashSet::default());
        let fits = |node: &usize| {
            let label = self.nodes[*node].label;
            bytes += NODE_BYTES + usize::from(named.insert(label)) * self.labels.get(label).bytes();
            bytes <= MAX_BYTES
        };
        let mut kept = IndexSet::from_iter(order.into_iter().take_while(fits));
        kept.sort_unstable();
        kept
    }

    /// At most `limit` stacks, as pairs of numbers: twice a node's place among those that are
    /// `kept`, plus one for time in callees that are left out, and then nanoseconds.
    fn stacks(&self, own: &Times, kept: &IndexSet<usize>, limit: usize) -> Vec<u64> {
        let (totals, mut least_ns) = (self.totals(own), 0.0);
        loop {
            let mut stacks = BTreeMap::<usize, f64>::new();
            for (&leaf, &ns) in own {
                let mut wide = self.line(leaf).filter(|node| totals[node] >= least_ns);
                let place = wide
                    .find_map(|node| kept.get_index_of(&node))
                    .unwrap_or(ROOT);
                *stacks
                    .entry(2 * place + usize::from(kept[place] != leaf))
                    .or_default() += ns;
            }
            if stacks.len() <= limit {
                return Vec::from_iter(
                    stacks
                        .into_iter()
                        .flat_map(|(key, ns)| [key as u64, ns as u64]),
                );
            }
            least_ns = (2.0 * least_ns).max(totals[&ROOT] / (64 * limit) as f64);
        }
    }

    /// `nodes` has a pair for each node: how many places back its parent is, and twice its index in
    /// `labels` plus one if it folds.
    pub fn to_json(&self, labels: &mut Labels) -> Value {
        let kept = self.widest();
        let nodes = kept.iter().enumerate().flat_map(|(place, &node)| {
            let Node {
                parent,
                label,
                folds,
            } = self.nodes[node];
            let label = labels.id(self.labels.get(label).clone());
            [
                place - kept.get_index_of(&parent).unwrap_or(ROOT),
                2 * label + usize::from(folds),
            ]
        });
        let nodes = Vec::from_iter(nodes);
        let graphs = self.graphs.iter().map(|(step, own)| {
            let (key, limit) = match step {
                Some(step) => (step.to_string(), MAX_STEP_STACKS / (self.graphs.len() - 1)),
                None => ("all".into(), MAX_STACKS),
            };
            (key, self.stacks(own, &kept, limit))
        });
        json!({"nodes": nodes, "stacks": Value::from_iter(graphs)})
    }
}
