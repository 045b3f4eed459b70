//! How much of a GPU's room for threads a kernel fills, from its launch and the device. The limits
//! are those of CUDA's occupancy calculator.

use profd_capture::model::{GpuOp, GpuWork};
use profd_capture::proto::Device;

use crate::capture::Capture;

const WARP: u64 = 32;
const REGISTER_UNIT: u64 = 256;
/// A kernel must opt in to more shared memory than this.
const DEFAULT_SHARED_BYTES: u32 = 48 << 10;

/// In whole percent.
#[derive(Clone, Copy)]
pub struct Occupancy {
    /// Kineto's `est. achieved occupancy %`. Kineto takes a kernel that has opted in to more shared
    /// memory for one that cannot run, and gives it 0.
    pub estimated: u32,
    /// The same, but right for those kernels too.
    pub with_opt_in: Option<u32>,
}

/// None for a copy, and where the device's limits are not known.
pub fn of(capture: &Capture, op: &GpuOp) -> Option<Occupancy> {
    let GpuWork::Kernel {
        grid,
        block,
        registers_per_thread,
        shared_memory_bytes,
        ..
    } = op.work
    else {
        return None;
    };
    let has_opted_in = shared_memory_bytes > DEFAULT_SHARED_BYTES;
    let device = capture.devices.get(&(op.process, op.device));
    match device.and_then(|device| {
        percent(
            device,
            grid,
            block,
            registers_per_thread,
            shared_memory_bytes,
        )
    }) {
        Some(percent) => Some(Occupancy {
            estimated: if has_opted_in { 0 } else { percent },
            with_opt_in: Some(percent),
        }),
        None => {
            let launch = (grid, block, registers_per_thread, shared_memory_bytes);
            let estimated = *capture.stated_occupancy.get(&launch)?;
            Some(Occupancy {
                estimated,
                with_opt_in: (!has_opted_in).then_some(estimated),
            })
        }
    }
}

/// The share of the GPU's multiprocessors that get one of a kernel's blocks.
pub fn spread(capture: &Capture, op: &GpuOp) -> Option<f32> {
    let GpuWork::Kernel { grid, .. } = op.work else {
        return None;
    };
    let device = capture.devices.get(&(op.process, op.device))?;
    let blocks: f32 = grid.iter().map(|&size| size as f32).product();
    (blocks > 0.0).then(|| (blocks / device.multiprocessors as f32).min(1.0))
}

fn percent(
    device: &Device,
    grid: [u32; 3],
    block: [u32; 3],
    registers: u32,
    shared_bytes: u32,
) -> Option<u32> {
    let known = |number: u32| (number > 0).then_some(u64::from(number));
    let product = |sizes: [u32; 3]| {
        sizes
            .into_iter()
            .try_fold(1u64, |all, size| all.checked_mul(known(size)?))
    };
    let (blocks, threads) = (product(grid)?, product(block)?);
    let (most_threads, warps) = (
        known(device.threads_per_multiprocessor)?,
        threads.div_ceil(WARP),
    );
    let capability = (device.compute_major, device.compute_minor);

    // Each quarter of a multiprocessor has its own registers, and a warp stays in one.
    let parts = if capability == (6, 0) { 2 } else { 4 };
    let of_warp = (u64::from(registers) * WARP).next_multiple_of(REGISTER_UNIT);
    let warps_in_part = (known(device.registers_per_multiprocessor)? / parts).checked_div(of_warp);
    // From Ampere on, the driver takes shared memory in each block for itself.
    let (reserved, unit) = if device.compute_major >= 8 {
        (1024, 128)
    } else {
        (0, 256)
    };
    let of_block = (u64::from(shared_bytes) + reserved).next_multiple_of(unit);
    let limits = [
        Some(known(device.blocks_per_multiprocessor).or(most_blocks(capability))?),
        Some(most_threads / WARP / warps),
        warps_in_part.map(|count| count * parts / warps),
        known(device.shared_bytes_per_multiprocessor)?.checked_div(of_block),
    ];
    // Single precision, so that a half rounds as it does in Kineto.
    let resident = limits.into_iter().flatten().min()? as f32;
    let resident = resident.min(blocks as f32 / known(device.multiprocessors)? as f32);
    Some((0.5 + f64::from(resident * threads as f32 / most_threads as f32) * 100.0) as u32)
}

/// The blocks that a multiprocessor can hold, which PyTorch's traces do not state.
fn most_blocks(capability: (u32, u32)) -> Option<u64> {
    Some(match capability {
        (7, 5) | (8, 6 | 7) | (10, 7) => 16,
        (8, 9) | (10, 1) | (11, 0) | (12, _) => 24,
        (5..=11, _) => 32,
        _ => return None,
    })
}
