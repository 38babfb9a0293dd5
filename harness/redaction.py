"""Keeps the environment's secrets out of results: a crash of the user's code can quote anything."""

import json
import os
import re
from typing import Any, TypeVar

from pydantic import BaseModel

M = TypeVar("M", bound=BaseModel)
_SECRET_NAME = re.compile("TOKEN(?!IZ)|SECRET|PASSW|(^|_)PASS$|CREDENTIAL|AUTH(?!OR_)|(^|_)(API)?KEY", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_SHORTEST_SECRET = 8
# A password can be an ordinary word, so names, kinds and what gets recorded are left as they are.
_QUOTING_FIELDS = {
    "message",
    "error",
    "problem",
    "text",
    "description",
    "notes",
    "not_checked",
    "settings",
    "runtime_options",
    "model",
    "rerun",
}


def _secrets() -> dict[str, str]:
    """Each secret's variable, longest secret first so that none is left in part."""
    found = {}
    for name, value in os.environ.items():
        for secret in [value.strip()] if _SECRET_NAME.search(name) else _PASSWORD_IN_URL.findall(value):
            if len(secret) >= _SHORTEST_SECRET and not secret.isdecimal():
                found[secret] = name
    return dict(sorted(found.items(), key=lambda pair: -len(pair[0])))


def _redact(value: Any, secrets: dict[str, str], quotes: bool = False) -> Any:
    if isinstance(value, BaseModel):
        fields = {name: _redact(part, secrets, name in _QUOTING_FIELDS) for name, part in value if name != "golden"}
        return value.model_copy(update=fields)
    if isinstance(value, dict):
        return {name: _redact(part, secrets, quotes) for name, part in value.items()}
    if isinstance(value, list):
        return [_redact(part, secrets, quotes) for part in value]
    if quotes and isinstance(value, str):
        for secret, name in secrets.items():
            value = value.replace(secret, f"[{name}]")
    return value


def without_secrets(result: M) -> M:
    text = result.model_dump_json()
    quoted = {
        secret: name for secret, name in _secrets().items() if json.dumps(secret, ensure_ascii=False)[1:-1] in text
    }
    return _redact(result, quoted) if quoted else result
