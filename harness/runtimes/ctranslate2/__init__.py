"""A folder that CTranslate2's converter wrote: Whisper, or a text-to-text model."""

from harness.runtimes.ctranslate2.runtime import CTranslate2

RUNTIME = CTranslate2
