//! What each file of `analyses` implements.

use super::Finding;
use super::blocking_time::BlockingTime;
use crate::aggregates::Aggregates;
use crate::replay::Model;

/// Proposes findings from the aggregates. It need not care what else claims the same time, as
/// `settle` later grants each piece to one finding.
pub trait Analysis {
    /// Looks at one stepping process. `findings` holds what the analyses before it have proposed.
    fn examine_process(&self, _: &BlockingTime<'_>, _findings: &mut Vec<Finding>) {}

    /// Looks at all stepping processes together. Each finding comes with the index of the one whose
    /// time it claims.
    fn examine_job(&self, _: &Model<'_>, _: &[BlockingTime<'_>]) -> Vec<(usize, Finding)> {
        Vec::new()
    }

    /// Looks for what is no part of a mean step, such as a server's slowest requests. These findings
    /// claim no time, and each comes with its gain.
    fn examine_server(&self, _: &Aggregates<'_>, _: &[BlockingTime<'_>]) -> Vec<Finding> {
        Vec::new()
    }
}
