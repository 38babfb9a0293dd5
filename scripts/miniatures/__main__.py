"""Make the miniatures in models/: all of them, or the one that is named."""

import argparse

from devkit.projects import MODELS
from scripts.miniatures import granite, marian, moonshine, parakeet, qwen2_audio, wav2vec2
from scripts.training import make_repeatable

RECIPES = {
    "granite-mini": granite,
    "moonshine-mini": moonshine,
    "marian-mini": marian,
    "parakeet-ctc-mini": parakeet.CTC,
    "parakeet-tdt-mini": parakeet.TDT,
    "parakeet-rnnt-mini": parakeet.RNNT,
    "qwen2-audio-mini": qwen2_audio,
    "wav2vec2-mini": wav2vec2,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.miniatures", description=__doc__)
    parser.add_argument("name", nargs="?", choices=RECIPES)
    chosen = parser.parse_args().name
    for name in [chosen] if chosen else RECIPES:
        print(name)
        make_repeatable()
        RECIPES[name].make(MODELS / name)
        RECIPES[name].check(MODELS / name)


if __name__ == "__main__":
    main()
