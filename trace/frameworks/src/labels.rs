//! What the words in a label, or in a function's name, say of the phase.

use crate::cause::Phase;
use crate::framework::Meaning;
use crate::glob::Globs;
use crate::rules;

#[rustfmt::skip]
const PHASE_WORDS: &[(Phase, &[&str])] = &[
    (Phase::Data, &["data", "dataload", "dataloader", "dataloading", "loader"]),
    (Phase::Forward, &["forward", "fwd"]),
    (Phase::Backward, &["backward", "backwards", "bwd", "backprop"]),
    (Phase::Optimizer, &["optimizer", "optimiser", "optim", "opt"]),
    (Phase::Evaluation, &[
        "eval", "evaluate", "evaluation", "val", "valid", "validate", "validation", "test",
    ]),
];

/// Words that do not change which phase a name means, as in `forward_pass` or `run_eval`.
#[rustfmt::skip]
const FILLERS: &[&str] = &[
    "pass", "phase", "step", "model", "net", "loop", "epoch", "run", "do", "one", "single", "full",
    "on", "set", "split", "batch", "fn", "loss", "accuracy", "metrics", "compute", "get", "next",
    "load", "loading", "fetch", "wait", "update", "and",
];

/// Whether the job chose the label, and not its framework.
pub fn is_chosen_by_job(label: &str) -> bool {
    !label.is_empty() && !rules::native_means(label, Meaning::OwnLabel)
}

/// Whether a library opens the NVTX domain for its own ranges.
pub fn is_librarys_domain(domain: &str) -> bool {
    static DOMAINS: Globs = Globs::new(&[
        "NCCL", "NVSHMEM", "TSL", "CCCL", "cuBLAS*", "cuDNN*", "TensorRT",
    ]);
    DOMAINS.matches(domain)
}

/// The phase that a name such as `## forward ##` or `optimizer.step` names as a whole.
pub fn named_phase(name: &str) -> Option<Phase> {
    let name = name.to_lowercase();
    let words = name.split(|c: char| !c.is_alphabetic());
    let mut phases = words
        .filter(|word| !word.is_empty() && !FILLERS.contains(word))
        .map(|word| PHASE_WORDS.iter().find(|(_, words)| words.contains(&word)));
    let &(phase, _) = phases.next()??;
    phases
        .all(|other| other.is_some_and(|other| other.0 == phase))
        .then_some(phase)
}

/// The phase that a label has by a framework's rule, or else mentions.
pub fn phase(label: &str) -> Option<Phase> {
    (rules::of_native(label).find_map(Meaning::phase)).or_else(|| mentioned_phase(label))
}

/// The phase in a label that may cover only a part of it, such as `attention.forward`.
fn mentioned_phase(label: &str) -> Option<Phase> {
    #[rustfmt::skip]
    static MENTIONS: [(Phase, Globs); 4] = [
        (Phase::Backward, Globs::new(&["*backward*"])),
        (Phase::Forward, Globs::new(&["*forward*", "*.training_step"])),
        (Phase::Optimizer, Globs::new(&["*optimizer*"])),
        (Phase::Data, Globs::new(&["*dataload*", "*data_load*", "*data load*"])),
    ];
    let label = label.to_lowercase();
    let mut phases = MENTIONS
        .iter()
        .filter(|(_, patterns)| patterns.matches(&label));
    // `forward_backward` is neither.
    phases
        .next()
        .filter(|_| phases.next().is_none())
        .map(|&(phase, _)| phase)
}

/// Whether a function or a label has the name of an evaluation loop.
pub fn names_evaluation(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or_default();
    last == "estimate_loss" || named_phase(last) == Some(Phase::Evaluation)
}

/// Whether a function has the name of one that saves the job's state.
pub fn names_checkpoint(name: &str) -> bool {
    let is_telling = |word: &str| ["checkpoint", "ckpt", "save"].contains(&word);
    name.to_lowercase().split('_').any(is_telling)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stands_for_a_phase_only_if_it_says_nothing_more() {
        for (name, phase) in [
            ("## forward ##", Some(Phase::Forward)),
            ("Backward pass", Some(Phase::Backward)),
            ("optimizer.step", Some(Phase::Optimizer)),
            ("load_data", Some(Phase::Data)),
            ("run_validation_epoch", Some(Phase::Evaluation)),
            ("attention.forward", None),
            ("## forward:sparse_arch ##", None),
            ("## sparse_data_dist ##", None),
            ("forward_backward", None),
            ("evaluate_actions", None),
            ("train_and_evaluate", None),
            ("step", None),
        ] {
            assert_eq!(named_phase(name), phase, "{name}");
        }
    }
}
