//! Adds to a stack the names that only the job's Python objects have.

use profd_frameworks::known::pytorch::{
    CHECKPOINT_FILE, DYNAMO_DISABLED, DYNAMO_FILES, MODULE_CALLS, MODULE_FILE, OPTIMIZER_FILE,
    RECOMPUTING,
};
use profd_unwind::python::Code;

use super::raw::{Modules, RawFrame};
use crate::lock;
use crate::processes::Process;
use crate::processes::objects::{Callers, LiveObjects, note_optimizer};

/// `frames` go from the root to the leaf.
pub(super) fn add_names(
    process: &Process,
    modules: &Modules,
    mut frames: Vec<RawFrame>,
) -> Vec<RawFrame> {
    let Some(objects) = process.objects() else {
        return frames;
    };
    let LiveObjects {
        interpreter,
        layers,
        cells,
        kernels,
        uses_dynamo,
        optimizers,
    } = &mut *lock(objects);
    layers.forget_old();
    let (mut model, mut is_in_wrapper, mut recomputes, mut at) = (None, false, false, 0);
    // The library of the frame before, and whether it is a fused kernel.
    let (mut last, mut is_in_optimizer) = ((0, false), false);
    let mut caller_compiles = false;
    while let Some(frame) = frames.get_mut(at) {
        match frame {
            RawFrame::Python {
                code,
                first_local,
                cell,
                ..
            } => {
                *cell = cells.name(interpreter, &code.file);
                let is_dynamos = DYNAMO_FILES.iter().any(|file| code.file.ends_with(file));
                *uses_dynamo |= caller_compiles && !is_dynamos;
                caller_compiles = is_dynamos && !code.name.starts_with(DYNAMO_DISABLED);
                if is_in_optimizer && code.name.ends_with("step") {
                    note_optimizer(optimizers, *first_local);
                }
                is_in_optimizer |= code.file.ends_with(OPTIMIZER_FILE);
                let [is_wrapper, is_call] = MODULE_CALLS.map(|method| is_method(code, method));
                let module = (is_wrapper || is_call && !is_in_wrapper).then_some(*first_local);
                is_in_wrapper |= is_wrapper;
                recomputes |= code.file.ends_with(CHECKPOINT_FILE)
                    && RECOMPUTING.iter().any(|name| code.name.ends_with(name));
                let holders = frames[..at].iter().filter_map(|frame| match frame {
                    RawFrame::Python { first_local, .. } => Some(*first_local),
                    _ => None,
                });
                let callers = Callers {
                    model,
                    holders,
                    recomputes,
                };
                if let Some(layer) = module.and_then(|one| layers.name(interpreter, one, callers)) {
                    model = Some(layer.model);
                    frames.insert(at, RawFrame::Named(layer.frame));
                    at += 1;
                }
                last = (0, false);
            }
            RawFrame::Native { module, .. } if !modules[*module].is_inductors => last = (0, false),
            RawFrame::Native { module, .. } if last == (modules[*module].id, true) => {
                frames.remove(at);
                continue;
            }
            RawFrame::Native { module, .. } if last.0 != modules[*module].id => {
                let module = &modules[*module];
                let kernel = kernels.frame(interpreter, &process.image.space, module);
                last = (module.id, kernel.is_some());
                if let Some(kernel) = kernel {
                    *frame = RawFrame::Named(kernel);
                }
            }
            _ => {}
        }
        at += 1;
    }
    frames
}

fn is_method(code: &Code, method: &str) -> bool {
    let class = code.name.strip_suffix(method);
    class.is_some_and(|class| class.is_empty() || class.ends_with('.'))
        && code.file.ends_with(MODULE_FILE)
}
