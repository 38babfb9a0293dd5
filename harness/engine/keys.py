"""Names each piece of work by all that can change its result."""

import uuid
from dataclasses import asdict

from harness.cases.item import Item
from harness.engine.cache import key
from harness.engine.machine import machine_key
from harness.engine.plan import Plan
from harness.specs import CPU, CandidateSpec


class Keys:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        settings = plan.reference.settings
        uses_gpu = settings.device != "cpu" or any(spec.providers[0] != CPU for spec in plan.candidates)
        files = [plan.artefacts.get(role) for role in ("model", "adapter")]
        language = plan.reference.language_in_weights and settings.language
        # A model's own code can import or read anything, so what it computed is never reused.
        remote_code = settings.trust_remote_code and uuid.uuid4().hex
        self.weights = key("weights", machine_key(uses_gpu), files, remote_code, settings.device, language)
        self._reference = key(self.weights, asdict(settings))

    def reference(self, what: str, item: Item) -> str:
        probe = item.probe and item.probe.model_dump()
        languages = item.case.language, item.case.source_language
        return key(what, self._reference, self._plan.inputs[item.case.id], languages, item.is_sampled, probe)

    def merged_folder(self) -> str:
        return key("merged", self.weights)

    def exported_folder(self) -> str:
        return key("exported", self.weights, self._plan.artefacts.get("merged"))

    def candidate(self, what: str, spec: CandidateSpec, item: Item | None = None) -> str | None:
        """The user's own code has no key: we cannot know what it reads."""
        if spec.runs_user_code:
            return None
        artefacts = self._plan.artefacts
        files = artefacts.get(spec.name), artefacts.get("merged") if spec.checkpoint else None
        how = spec.kind, spec.builds_export, spec.providers, spec.limits.precision
        return key(what, self._reference, files, how, item and self.reference("", item))
