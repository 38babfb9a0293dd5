"""Parakeet as a token-and-duration transducer: each step also says how many frames to move on."""

from harness.families.kinds.transducer import TransducerFamily


class ParakeetTdt(TransducerFamily):
    auto_class = "AutoModelForTDT"
    head = "tdt"

    @property
    def durations(self) -> int:
        return len(self.config.durations)

    def notes(self) -> list[str]:
        if list(self.config.durations) == list(range(self.durations)):
            return super().notes()
        return [
            *super().notes(),
            f"The model was trained with the durations {list(self.config.durations)}. transformers, onnx-asr and "
            "sherpa-onnx all move on by a duration's place in that list, and so does this check.",
        ]


FAMILY = ParakeetTdt
