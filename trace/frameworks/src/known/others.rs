//! Libraries of which profd knows little more than the name. Programs that people run and change,
//! such as torchtitan, are left out on purpose.

use crate::cause::{Cause, Phase};
use crate::framework::{Framework, KernelKind, Meaning::*};

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    packages: "\
        torch_geometric torch_scatter torch_sparse torch_optimizer torch_tensorrt triton xformers \
        flash_attn flashinfer liger_kernel bitsandbytes transformer_engine apex fairscale \
        colossalai horovod intel_extension_for_pytorch habana_frameworks ignite composer fastai \
        fastcore mmengine mmcv sentencepiece tiktoken open_clip kornia monai dgl einops opt_einsum \
        optree etils ml_dtypes ml_collections tensorstore onnx onnxscript tensorrt \
        openvino paddle cupy cudf cuml nvidia nvtx pynvml pycuda numba llvmlite mpi4py \
        scipy pandas polars pyarrow sklearn skimage statsmodels xgboost lightgbm catboost sympy \
        mpmath networkx xarray dask zarr h5py netCDF4 lmdb duckdb faiss numexpr PIL cv2 imageio \
        imgaug albumentations albucore av decord librosa soundfile soxr pydub pycocotools nibabel \
        pydicom tifffile shapely rasterio rdkit webdataset litdata ffcv nltk spacy thinc ftfy \
        sacrebleu rouge_score gym gymnasium mujoco stable_baselines3 matplotlib mpl_toolkits \
        seaborn plotly wandb mlflow tensorboard tensorboardX comet_ml neptune clearml trackio \
        optuna ray submitit hydra omegaconf gin absl fire click typer tyro jsonargparse tqdm rich \
        colorama termcolor tabulate pygments loguru structlog sentry_sdk opentelemetry \
        prometheus_client psutil setproctitle threadpoolctl joblib loky multiprocess billiard \
        celery dill cloudpickle msgpack msgspec orjson ujson simplejson yaml ruamel toml tomli \
        tomlkit hjson jsonschema lxml bs4 regex jinja2 markupsafe dateutil pytz xxhash lz4 \
        zstandard fsspec s3fs gcsfs smart_open filelock boto3 botocore aiobotocore s3transfer \
        azure google grpc zmq redis kafka pymongo psycopg psycopg2 sqlalchemy pyspark py4j \
        requests urllib3 httpx httpcore h11 h2 aiohttp yarl multidict websockets certifi idna \
        charset_normalizer cryptography trio gevent greenlet eventlet tornado twisted \
        flask werkzeug django gunicorn gradio streamlit openai anthropic \
        pydantic pydantic_core attr attrs cattrs beartype typeguard typing_extensions \
        typing_inspection six wrapt decorator deprecated tenacity backoff cachetools toolz \
        more_itertools sortedcontainers packaging pyparsing cffi importlib_metadata setuptools \
        pkg_resources pip _distutils_hack pytest _pytest pluggy coverage debugpy pydevd",
    launchers: "horovodrun",
    files: &[
        (Monitors, &["tqdm/_monitor.py", "wandb/*", "tensorboard/*", "tensorboardX/*", "sentry_sdk/*"]),
        (Trains, &["fairscale/*", "composer/*", "ignite/*", "fastai/*", "mmengine/*"]),
        (Does(Cause::Logging), &["*tensorboard/*", "*tensorboardX/*", "*wandb/*", "*mlflow/*", "*loguru/*"]),
    ],
    python: &[
        (Does(Cause::Compile), &["*triton/compiler/*"], &["compile"]),
        (Does(Cause::Compile), &["*numba/core/compiler.py"], &["*compile*"]),
        (Recomputes, &["*/checkpoint/checkpoint_activations.py"], &["backward"]),
        (StartsProcess, &["billiard/process.py"], &["_bootstrap"]),
        (StartsProcess, &["gunicorn/workers/base.py"], &["init_process"]),
        (AwaitsWork, &["gunicorn/workers/sync.py"], &["wait"]),
        (AwaitsWork, &["grpc/_server.py"], &["_serve", "wait_for_termination"]),
        (Blocks, &["grpc/_common.py"], &["wait", "_wait_once"]),
    ],
    native: &[(In(Phase::Communication), &["nccl*", "rccl*", "MPI_*", "PMPI_*"])],
    communication_kernels: &[
        // NCCL, AMD's RCCL, MSCCL and NVSHMEM.
        "nccl", "rccl", "msccl", "nvshmem",
        // vLLM, SGLang and AITER.
        "cross_device_", "quickreduce", "allreduce_prototype_", "allgather_", "deep_ep",
        // TensorRT-LLM, FlashInfer and Transformer Engine.
        "oneShotAllReduce", "twoShotAllReduce", "allreduce_fusion_", "userbuffers_",
    ],
    // FlashAttention, FlashInfer, vLLM and SGLang.
    kernels: &[
        (KernelKind::Attention, &[
            "*flash_fwd*", "*flash_bwd*", "*flashattn*", "*fmha*", "*paged_attention*", "*unified_attention*",
            "*withpagedkvcache*", "*withraggedkvcache*", "*attn_fwd*", "*attn_bwd*",
        ]),
        (KernelKind::Matmul, &["*marlin", "fused_moe_kernel*", "*matmul*"]),
        (KernelKind::Reduction, &["*rms_norm*", "*rmsnorm*"]),
        (KernelKind::Elementwise, &["*act_and_mul*", "*rotary*"]),
        (KernelKind::Copy, &["*reshape_and_cache*"]),
    ],
    ..Framework::EMPTY
};

/// Packages whose names a job may well give to a file or a folder of its own. They count as
/// libraries only where they are installed.
pub const COMMON_WORDS: &str = "datasets evaluate kernels streaming grain distributed cuda tree";
