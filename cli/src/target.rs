//! The options that name running processes.

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, Args};
use profd_api::proto::RecordRequest;

use crate::list_item::Trimmed;

#[derive(Args)]
#[group(skip)]
#[command(group = ArgGroup::new("target"))]
pub struct TargetArgs {
    /// These processes
    #[arg(short, long, group = "target", num_args = 1.., value_delimiter = ',', value_parser = Trimmed(clap::value_parser!(u32)))]
    pub pid: Vec<u32>,
    /// All processes in this cgroup and under it
    #[arg(long, group = "target", value_name = "PATH", value_parser = NonEmptyStringValueParser::new())]
    pub cgroup: Option<String>,
    /// A Kubernetes pod that runs on this node
    #[arg(long, group = "target", value_name = "[NS/]NAME", value_parser = NonEmptyStringValueParser::new())]
    pub pod: Option<String>,
    /// What a Slurm job runs on this node
    #[arg(long, group = "target", value_name = "SLURM_ID", value_parser = NonEmptyStringValueParser::new())]
    pub job: Option<String>,
    /// The whole machine
    #[arg(long, group = "target")]
    pub all: bool,
}

impl TargetArgs {
    pub const NAMES: [&str; 5] = ["pid", "cgroup", "pod", "job", "all"];

    pub fn request(&self) -> RecordRequest {
        RecordRequest {
            pids: self.pid.clone(),
            cgroup: self.cgroup.clone().unwrap_or_default(),
            pod: self.pod.clone().unwrap_or_default(),
            job: self.job.clone().unwrap_or_default(),
            all: self.all,
            ..RecordRequest::default()
        }
    }
}
