"""Which settings of a candidate's config are not the reference's. It explains a failure, and never causes one."""

from collections.abc import Collection
from typing import Any

from harness.wording import names

_VOLATILE = {
    *("_name_or_path", "transformers_version", "dtype", "use_cache", "architectures"),
    # Some versions move these to the generation config, where they are compared.
    *("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids", "max_length"),
}


def flattened(table: dict[str, Any], ignored: Collection[str] = (), prefix: str = "") -> dict[str, object]:
    """Without what changes when a model is merely saved again."""
    flat: dict[str, object] = {}
    for key, value in table.items():
        if key not in _VOLATILE and key not in ignored:
            flat |= (
                flattened(value, ignored, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
            )
    return flat


def config_changes(label: str, own: Any, reference: Any, ignored: Collection[str] = ()) -> list[str]:
    actual, expected = (flattened(config.to_dict(), ignored) for config in (own, reference))
    changed = [f"{key} is {actual[key]!r}, not {was!r}" for key, was in expected.items() if actual.get(key, was) != was]
    return [f"In its {label}, {names(changed)}."] if changed else []
