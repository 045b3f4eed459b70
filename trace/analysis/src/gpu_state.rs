//! What NVML said of a GPU during a step.

use profd_capture::model::Gauge;

/// NVML's reasons for a clock that is held down, by their bits in `nvml.h`. An idle GPU (bit 0) is
/// not throttled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Throttle {
    Thermal,
    PowerBrake,
    HardwareSlowdown,
    PowerCap,
    SyncBoost,
    ClockSetting,
}

impl Throttle {
    const BITS: [(Self, u64); 6] = [
        (Self::Thermal, 0x20 | 0x40),
        (Self::PowerBrake, 0x80),
        (Self::HardwareSlowdown, 0x8),
        (Self::PowerCap, 0x4),
        (Self::SyncBoost, 0x10),
        (Self::ClockSetting, 0x2 | 0x100),
    ];

    /// The gravest first.
    pub fn among(bits: u64) -> impl Iterator<Item = Self> {
        // The hardware's general bit is also set with either of its particular ones.
        let bits = if bits & (0x40 | 0x80) != 0 {
            bits & !0x8
        } else {
            bits
        };
        (Self::BITS.into_iter())
            .filter_map(move |(reason, own)| (bits & own != 0).then_some(reason))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Thermal => "thermal",
            Self::PowerBrake => "power_brake",
            Self::HardwareSlowdown => "hardware_slowdown",
            Self::PowerCap => "power_cap",
            Self::SyncBoost => "sync_boost",
            Self::ClockSetting => "clock_setting",
        }
    }
}

/// The mean of some readings.
#[derive(Clone, Copy, Default)]
pub struct Mean {
    sum: f64,
    count: u64,
}

impl Mean {
    fn add(&mut self, value: u64) {
        self.sum += value as f64;
        self.count += 1;
    }

    pub fn get(self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }
}

#[derive(Clone, Copy, Default)]
pub struct GpuState {
    pub clock_mhz: Mean,
    pub milliwatts: Mean,
    /// The most that was in use.
    pub memory_bytes: Option<u64>,
    /// All that were seen, as NVML's bits.
    pub reasons: u64,
}

impl GpuState {
    pub(crate) fn add(&mut self, gauge: Gauge, value: u64) {
        match gauge {
            Gauge::ClockMhz => self.clock_mhz.add(value),
            Gauge::Milliwatts => self.milliwatts.add(value),
            Gauge::MemoryBytes => self.memory_bytes = self.memory_bytes.max(Some(value)),
            Gauge::ClockReasons => self.reasons |= value,
            Gauge::Unknown => {}
        }
    }

    pub fn throttles(&self) -> impl Iterator<Item = Throttle> + use<> {
        Throttle::among(self.reasons)
    }
}
