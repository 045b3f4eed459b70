//! Polls NVIDIA's management library for the clocks, power and memory of the GPUs that some processes
//! use. That needs nothing inside them. NVML can block for long, so it has a thread of its own.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use nvml_wrapper::enum_wrappers::device::Clock;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use profd_capture::model::Gauge;
use profd_capture::proto::Gpu;
use profd_ebpf::monotonic_ns;

use crate::SECOND;
use crate::processes::ProcessKey;

const BETWEEN_POLLS: Duration = Duration::from_millis(100);
/// Listing a GPU's processes is the slowest query, and its answer seldom changes.
const BETWEEN_LISTINGS_NS: u64 = SECOND;
/// This exists wherever the kernel has NVIDIA's driver, in containers too.
const DRIVER: &str = "/proc/driver/nvidia";

/// A process that may use a GPU.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Candidate {
    pub key: ProcessKey,
    pub pid: u32,
    /// The GPUs that it is known to use. In a container, NVML's pids may not be the engine's.
    pub uuids: Vec<String>,
}

/// One GPU at one time.
pub(crate) struct State {
    pub index: u32,
    pub time_ns: u64,
    pub users: Vec<ProcessKey>,
    /// Those that this GPU has.
    pub gauges: Vec<(Gauge, u64)>,
}

pub(crate) enum Report {
    /// This comes before the GPU's first state.
    Found(Gpu),
    State(State),
    Failed(String),
}

/// Dropping this ends the thread, which lets go of the driver.
pub(crate) struct Monitor {
    candidates: mpsc::Sender<Vec<Candidate>>,
    pub reports: mpsc::Receiver<Report>,
}

impl Monitor {
    pub fn start() -> Self {
        let ((candidates, requests), (sender, reports)) = (mpsc::channel(), mpsc::channel());
        let failures = sender.clone();
        let thread = std::thread::Builder::new().name("nvml".into());
        let started = thread.spawn(move || {
            match Nvml::init().and_then(|nvml| poll(&nvml, &requests, &sender)) {
                Ok(()) => {}
                Err(NvmlError::LibloadingError(error)) if !Path::new(DRIVER).exists() => {
                    tracing::debug!("this machine has neither NVML nor NVIDIA's driver: {error}")
                }
                Err(error) => _ = sender.send(Report::Failed(error.to_string())),
            }
        });
        if let Err(error) = started {
            let _ = failures.send(Report::Failed(error.to_string()));
        }
        Self {
            candidates,
            reports,
        }
    }

    /// Only the GPUs of these processes are polled from now on.
    pub fn watch(&self, candidates: Vec<Candidate>) {
        let _ = self.candidates.send(candidates);
    }
}

struct Watched<'a> {
    device: Device<'a>,
    index: u32,
    uuid: String,
    users: Vec<ProcessKey>,
    is_reported: bool,
}

fn poll(
    nvml: &Nvml,
    requests: &mpsc::Receiver<Vec<Candidate>>,
    reports: &mpsc::Sender<Report>,
) -> Result<(), NvmlError> {
    // A job's cgroup may allow only some of the GPUs, so one that refuses is no failure.
    let (mut gpus, mut refusal) = (Vec::new(), None);
    for index in 0..nvml.device_count()? {
        match nvml.device_by_index(index) {
            Ok(device) => gpus.push(Watched {
                uuid: device.uuid().unwrap_or_default(),
                device,
                index,
                users: Vec::new(),
                is_reported: false,
            }),
            Err(error) => refusal = Some(error),
        }
    }
    if let Some(error) = refusal.filter(|_| gpus.is_empty()) {
        return Err(error);
    }
    let (mut candidates, mut next_listing_ns) = (Vec::new(), 0);
    loop {
        match requests.recv_timeout(BETWEEN_POLLS) {
            Ok(newer) => {
                (candidates, next_listing_ns) = (requests.try_iter().last().unwrap_or(newer), 0)
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        if monotonic_ns() >= next_listing_ns {
            next_listing_ns = monotonic_ns() + BETWEEN_LISTINGS_NS;
            gpus.iter_mut().for_each(|gpu| gpu.find_users(&candidates));
        }
        for gpu in gpus.iter_mut().filter(|gpu| !gpu.users.is_empty()) {
            if !std::mem::replace(&mut gpu.is_reported, true) {
                let _ = reports.send(Report::Found(gpu.describe()));
            }
            let _ = reports.send(gpu.read().map_or_else(
                |error| Report::Failed(format!("GPU {}: {error}", gpu.index)),
                Report::State,
            ));
        }
    }
}

impl Watched<'_> {
    fn find_users(&mut self, candidates: &[Candidate]) {
        let listed = match candidates {
            [] => Vec::new(),
            _ => self.device.running_compute_processes().unwrap_or_default(),
        };
        let uses = |one: &&Candidate| {
            one.uuids.contains(&self.uuid) || listed.iter().any(|process| process.pid == one.pid)
        };
        self.users = Vec::from_iter(candidates.iter().filter(uses).map(|one| one.key));
    }

    fn describe(&self) -> Gpu {
        let device = &self.device;
        Gpu {
            index: self.index,
            name: device.name().unwrap_or_default(),
            uuid: self.uuid.clone(),
            max_clock_mhz: device.max_clock_info(Clock::SM).unwrap_or(0),
            power_limit_milliwatts: device.enforced_power_limit().unwrap_or(0),
            default_power_limit_milliwatts: device.power_management_limit_default().unwrap_or(0),
        }
    }

    /// Virtual GPUs lack some gauges, so this fails only if the GPU gives none.
    fn read(&self) -> Result<State, NvmlError> {
        let (device, time_ns) = (&self.device, monotonic_ns());
        let reasons = device.current_throttle_reasons();
        let answers = [
            (Gauge::ClockMhz, device.clock_info(Clock::SM).map(u64::from)),
            (Gauge::ClockReasons, reasons.map(|reasons| reasons.bits())),
            (Gauge::Milliwatts, device.power_usage().map(u64::from)),
            (Gauge::MemoryBytes, device.memory_info().map(|all| all.used)),
        ];
        let (mut gauges, mut failure) = (Vec::new(), None);
        for (gauge, answer) in answers {
            match answer {
                Ok(value) => gauges.push((gauge, value)),
                Err(error) => failure = Some(error),
            }
        }
        match failure {
            Some(error) if gauges.is_empty() => Err(error),
            _ => Ok(State {
                index: self.index,
                time_ns,
                users: self.users.clone(),
                gauges,
            }),
        }
    }
}
