"""The text of `golden/<suite>.json`: reading it, and writing it for people to review."""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePath

from pydantic import ValidationError

from harness.config import Suite
from harness.engine.cache import key
from harness.engine.machine import environment
from harness.errors import CannotCheckError
from harness.judge.normalise import normaliser_name
from harness.results import Golden

FORMAT = 1
# JSON escapes the line breaks in strings, so this matches only lists of numbers.
_NUMBER_LIST = re.compile(r"\[\n\s+((?:(?:-?\d+|null),?\n\s+)+)\]")


def read_golden(file: Path) -> Golden | None:
    remedy = "Restore it from version control, or delete it and record again."
    try:
        text = file.read_text(encoding="utf-8-sig")
        if conflict := re.search(r"^(<{7}|={7}|>{7})", text, re.MULTILINE):
            line = text.count("\n", 0, conflict.start()) + 1
            raise CannotCheckError(f"{file}:{line}: holds merge-conflict markers. Keep one side, then record again.")
        table = json.loads(text)
        if isinstance(table, dict) and isinstance(version := table.get("format"), int) and version > FORMAT:
            raise CannotCheckError(
                f"{file}: has format {version}, newer than this version reads ({FORMAT}). Upgrade equivalence-harness."
            )
        return Golden.model_validate(table)
    except FileNotFoundError:
        return None
    except ValidationError as error:
        problem = error.errors()[0]
        raise CannotCheckError(f"{file}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}. {remedy}") from None
    except (OSError, ValueError) as error:
        raise CannotCheckError(f"{file}: cannot be read as JSON: {error}. {remedy}") from None


def golden_text(golden: Golden) -> str:
    table = golden.model_dump(mode="json")
    table["cases"] = {
        case: {k: v for k, v in entry.items() if v not in (None, []) or k == "tokens"}
        for case, entry in table["cases"].items()
    }
    text = json.dumps(table, ensure_ascii=False, indent=2)
    return _NUMBER_LIST.sub(lambda match: f"[{' '.join(match[1].split())}]", text) + "\n"


def heading(suite: Suite, artefacts: Mapping[str, Mapping[str, str]]) -> Golden:
    """A golden of this suite, still without cases."""

    def portable(name: str) -> str:
        return PurePath(name).name if PurePath(name).is_absolute() else name

    model = {"model": portable(suite.model)} | ({"adapter": portable(suite.adapter)} if suite.adapter else {})
    model |= {f"{role} files": key(artefacts[role])[:16] for role in ("model", "adapter") if role in artefacts}
    told = {"revision", "language", "source_language", "system", "prompt", "generate", "sample_rate"}
    return Golden(
        model=model,
        settings=suite.model_dump(mode="json", include=told, exclude_defaults=True),
        normaliser=normaliser_name(suite.normaliser),
        environment=environment(),
        cases={},
    )
