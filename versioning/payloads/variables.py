"""Which environment variables are recorded with their values."""

import re
from collections.abc import Collection, Mapping
from fnmatch import translate
from functools import cache

from versioning.payloads import credentials

NOT_RECORDED = "[NOT RECORDED]"

# These can change what a program computes, and are not meant to hold secrets.
_REPRODUCTION_VARIABLES = """
    PATH HOME SHELL TMPDIR TZ LANG LANGUAGE LC_* SOURCE_DATE_EPOCH
    LD_LIBRARY_PATH LD_PRELOAD DYLD_LIBRARY_PATH CC CXX FC CFLAGS CXXFLAGS FFLAGS LDFLAGS LOADEDMODULES
    PYTHONPATH PYTHONHOME PYTHONHASHSEED PYTHONOPTIMIZE PYTHONUTF8 PYTHONIOENCODING PYTHONUNBUFFERED PYTHONWARNINGS
    PYTHONNOUSERSITE MPLBACKEND VIRTUAL_ENV CONDA_PREFIX CONDA_DEFAULT_ENV
    PIP_INDEX_URL PIP_EXTRA_INDEX_URL UV_INDEX_URL
    R_HOME R_LIBS R_LIBS_USER R_LIBS_SITE JULIA_PROJECT JULIA_DEPOT_PATH JAVA_HOME NODE_ENV NODE_PATH
    *_NUM_THREADS VECLIB_MAXIMUM_THREADS MKL_CBWR OPENBLAS_CORETYPE
    CUDA_HOME CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES CUBLAS_WORKSPACE_CONFIG
    NVIDIA_TF32_OVERRIDE TF_DETERMINISTIC_OPS XLA_FLAGS JAX_PLATFORMS JAX_ENABLE_X64
    SLURM_JOB_ID SLURM_ARRAY_TASK_ID SLURM_NTASKS SLURM_CPUS_PER_TASK SCIENCEDISCOVERY_PROJECT
"""


@cache
def _names() -> re.Pattern[str]:
    return re.compile("|".join(map(translate, _REPRODUCTION_VARIABLES.split())))


def matters_for_reproduction(name: str) -> bool:
    return bool(_names().match(name)) and not credentials.suggests_secret(name)


def recordable(variables: Mapping[str, str], passed: Collection[str]) -> dict[str, str]:
    """Every name, with its value only if that matters for reproduction or the caller `passed` it. Those come first.

    The values that remain must still be masked.
    """
    kept = {name: variables[name] for name in sorted(variables) if name in passed or matters_for_reproduction(name)}
    return kept | dict.fromkeys(sorted(variables.keys() - kept.keys()), NOT_RECORDED)
