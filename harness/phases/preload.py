"""Imported once by the process that workers fork from, so that no worker pays for these imports."""

import gc
import logging
import os
import warnings

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if not os.environ.get("EQUIV_DEBUG"):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

# Each worker turns it on again.
gc.disable()
import transformers.models.auto.tokenization_auto  # noqa: E402
import transformers.tokenization_utils_tokenizers  # noqa: E402, F401

import harness.compare.comparison  # noqa: E402
import harness.families.kinds.languages  # noqa: E402
import harness.phases.tasks  # noqa: E402
import harness.reference.native  # noqa: E402
import harness.runtimes.graphs  # noqa: E402, F401
from harness.execution.workers import silence  # noqa: E402

# A worker that starts just as its pool is stopped would print a traceback, before any code of ours runs in it.
silence()
