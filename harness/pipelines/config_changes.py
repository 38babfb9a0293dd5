"""Which settings of a candidate's config are not the reference's. It explains a failure, and never causes one."""

from typing import Any

from harness.wording import names

_VOLATILE = {
    *("_name_or_path", "transformers_version", "dtype", "has_lora_adapter", "use_cache", "architectures"),
    # Some versions move these to the generation config, where they are compared.
    *("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids", "max_length"),
}


def settings_of(table: dict[str, Any], prefix: str = "") -> dict[str, object]:
    """Flat, and without what changes when a model is merely saved again."""
    flat: dict[str, object] = {}
    for key, value in table.items():
        if key not in _VOLATILE:
            flat |= settings_of(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def config_changes(label: str, own: Any, reference: Any) -> list[str]:
    theirs, ours = settings_of(own.to_dict()), settings_of(reference.to_dict())
    changed = [f"{key} is {theirs[key]!r}, not {was!r}" for key, was in ours.items() if theirs.get(key, was) != was]
    return [f"In its {label}, {names(changed)}."] if changed else []
