"""Tells when a checkpoint's encoder is the reference's, so that its output need not be computed again."""

import zlib

from harness.families.kinds.family import Family, Model, to_array
from harness.pipelines.adapters import has_adapter
from harness.pipelines.config_changes import flattened


def encoder_digest(family: Family, model: Model) -> str | None:
    modules = family.encoder_modules(model)
    if not modules or any(map(has_adapter, modules)):
        return None
    config = flattened(model.config.to_dict(), family.settings_of_the_adapter)
    sums = [zlib.crc32(to_array(t.contiguous()).data) for module in modules for t in module.state_dict().values()]
    return f"{model.dtype}{sums}{sorted(config.items())}"
