//! Hugging Face's libraries: Transformers, Accelerate and those around them.

use crate::cause::{Cause, Phase};
use crate::framework::{Framework, Meaning::*};
use crate::serving::{Role, Server, function};
use crate::waste::{Remedy, Sign::Under};

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    packages: "transformers accelerate peft trl diffusers tokenizers safetensors huggingface_hub \
        hf_xet sentence_transformers optimum timm",
    source_tree: "transformers/activations.py transformers/cache_utils.py transformers/generation/ \
        transformers/integrations/ transformers/loss/ transformers/masking_utils.py \
        transformers/modeling_ transformers/models/ transformers/pytorch_utils.py \
        transformers/tokenization_ transformers/trainer transformers/utils/ accelerate/accelerator.py \
        accelerate/data_loader.py accelerate/optimizer.py accelerate/utils/ \
        datasets/arrow_dataset.py datasets/formatting/ datasets/iterable_dataset.py",
    launchers: "accelerate accelerate-launch accelerate.commands.launch \
        accelerate.commands.accelerate_cli",
    files: &[
        (Trains, &[
            "transformers/*", "accelerate/*", "peft/*", "trl/*", "diffusers/*", "timm/*",
            "sentence_transformers/*",
        ]),
        (Preprocesses, &["*tokeniz*", "*processing_*", "*feature_extraction*"]),
        (In(Phase::Data), &["accelerate/data_loader.py"]),
        (In(Phase::Optimizer), &["accelerate/optimizer.py"]),
        (Tags("transformers model"), &["transformers/models/*"]),
        (Tags("transformers trainer"), &["transformers/trainer.py"]),
    ],
    python: &[
        (Does(Cause::Checkpoint), &["*safetensors/*"], &["save*"]),
        (In(Phase::Data), &["transformers/trainer.py"], &["get_batch_samples"]),
        (In(Phase::Backward), &["accelerate/accelerator.py"], &["backward"]),
        (In(Phase::Optimizer), &["accelerate/accelerator.py"], &["clip_grad_*"]),
        (Tags("metrics"), &["transformers/trainer.py"], &["log"]),
        (Tags("trainer log"), &["transformers/trainer.py"], &["log"]),
    ],
    servers: &[Server {
        when: &[],
        helps_trainers: true,
        functions: &[
            function("transformers.generation.utils", "GenerationMixin.generate", Role::Request(None)),
            function("transformers.generation.utils", "GenerationMixin.prepare_inputs_for_generation", Role::Pass),
        ],
    }],
    remedies: &[
        Remedy {
            when: &[Under("transformers model")],
            changes: &[("recomputation", NO_CHECKPOINTING)],
        },
        Remedy {
            when: &[Under("transformers trainer")],
            changes: &[
                ("recomputation", NO_CHECKPOINTING),
                ("adam", "TrainingArguments(..., optim=\"adamw_torch_fused\")"),
                ("tf32", "TrainingArguments(..., tf32=True)"),
                ("float16", "TrainingArguments(..., fp16=True)"),
                ("chains on a CPU", "TrainingArguments(..., torch_compile=True)"),
                ("chains on a GPU", "TrainingArguments(..., torch_compile=True)"),
                ("small grids", "TrainingArguments(..., per_device_train_batch_size=4 * batch_size)"),
            ],
        },
        Remedy {
            when: &[Under("trainer log")],
            changes: &[("metrics", "TrainingArguments(..., logging_steps=50)")],
        },
    ],
    ..Framework::EMPTY
};

/// Either of the two turns it on.
const NO_CHECKPOINTING: &str =
    "model.gradient_checkpointing_disable()  # also unset it in TrainingArguments";
