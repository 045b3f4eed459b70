//! PyTorch Lightning.

use crate::cause::Phase;
use crate::framework::{Framework, Meaning::*};
use crate::waste::{Remedy, Sign::Under};

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    packages: "lightning lightning_fabric lightning_utilities pytorch_lightning torchmetrics",
    source_tree: "lightning/fabric/ lightning/pytorch/",
    files: &[
        (Trains, &["lightning*", "pytorch_lightning/*", "torchmetrics/*"]),
        (In(Phase::Data), &["*/loops/fetchers.py"]),
        (Tags("lightning"), &["*/loops/fit_loop.py"]),
        (Tags("metrics"), &["*/connectors/logger_connector/*"]),
    ],
    python: &[(Evaluates, &["*/loops/evaluation_loop.py"], &["run"])],
    native: &[(OwnLabel, &["[pl]*"])],
    remedies: &[Remedy {
        when: &[Under("lightning")],
        changes: &[("float16", "Trainer(..., precision=\"16-mixed\")")],
    }],
    ..Framework::EMPTY
};
