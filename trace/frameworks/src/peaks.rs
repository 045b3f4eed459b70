//! The most arithmetic that a GPU can do, as its maker's data sheet gives it for dense matrices.
//! NVIDIA's headline figures are twice these, as they assume sparse ones.

use crate::framework::Precision;
use crate::glob::Globs;

pub struct Peaks {
    /// As the driver gives them.
    names: Globs,
    /// A MIG slice has the whole card's name, but fewer multiprocessors.
    multiprocessors: u32,
    /// In the order of `Precision`, and 0 for a type that the sheet does not have.
    teraflops: [f64; 6],
}

const fn gpu(names: &'static [&'static str], multiprocessors: u32, teraflops: [f64; 6]) -> Peaks {
    Peaks {
        names: Globs::new(names),
        multiprocessors,
        teraflops,
    }
}

#[rustfmt::skip]
static GPUS: [Peaks; 12] = [
    // FP64, FP32, TF32, FP16 and BF16, FP8, INT8
    gpu(&["Tesla V100-SXM2*", "Tesla V100-DGXS*"], 80, [7.8, 15.7, 0.0, 125.0, 0.0, 0.0]),
    gpu(&["Tesla V100-PCIE*"], 80, [7.0, 14.0, 0.0, 112.0, 0.0, 0.0]),
    gpu(&["Tesla T4"], 40, [0.0, 8.1, 0.0, 65.0, 0.0, 130.0]),
    gpu(&["NVIDIA A100*", "A100*"], 108, [19.5, 19.5, 156.0, 312.0, 0.0, 624.0]),
    gpu(&["NVIDIA A10"], 72, [0.0, 31.2, 62.5, 125.0, 0.0, 250.0]),
    gpu(&["NVIDIA L4"], 58, [0.0, 30.3, 60.0, 121.0, 242.5, 242.5]),
    gpu(&["NVIDIA H100 80GB HBM3", "NVIDIA H200"], 132, [66.9, 66.9, 494.7, 989.4, 1978.9, 1978.9]),
    gpu(&["NVIDIA H100 PCIe"], 114, [51.2, 51.2, 378.0, 756.0, 1513.0, 1513.0]),
    gpu(&["NVIDIA H100 NVL", "NVIDIA H200 NVL"], 132, [60.0, 60.0, 417.5, 835.5, 1670.5, 1670.5]),
    gpu(&["NVIDIA B200"], 148, [37.0, 75.0, 1100.0, 2250.0, 4500.0, 4500.0]),
    gpu(&["AMD Instinct MI300X*", "AMD Instinct MI325X*"], 304, [163.4, 163.4, 653.7, 1307.4, 2614.9, 2614.9]),
    gpu(&["AMD Instinct MI210*"], 104, [45.3, 45.3, 0.0, 181.0, 0.0, 181.0]),
];

impl Peaks {
    /// `multiprocessors` is 0 if their number is not known.
    pub fn of(name: &str, multiprocessors: u32) -> Option<&'static Self> {
        let is_whole = |gpu: &Self| {
            [0, gpu.multiprocessors].contains(&multiprocessors) && !name.contains("MIG")
        };
        GPUS.iter()
            .find(|gpu| gpu.names.matches(name) && is_whole(gpu))
    }

    pub fn flops_per_second(&self, precision: Precision) -> Option<f64> {
        Some(self.teraflops[precision as usize] * 1e12).filter(|&peak| peak > 0.0)
    }
}
