"""A tiny random model of each architecture through every pipeline that it has, with probes.

usage: python -m benchmarks.architectures NAME ...    (a `model_type`, or `nllb`, `mbart50`)
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.tables import header, print_row
from devkit.architectures import CLASSES, VARIANTS, build
from devkit.projects import write_suite
from harness.gate import check_suite
from harness.report import phrases
from harness.suite.config import load_config
from harness.suite.options import Options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*CLASSES, *VARIANTS], metavar="NAME")
    names = parser.parse_args().names
    print(header("Architecture", "Pipeline", "Verdict", "Cases and probes", "Largest error"))
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write_suite(folder, **build(name, folder))
            options = Options(folder / "reports", update=True, workers=1, cache=False, audio=False)
            checked = check_suite(load_config(folder / "equivalence.toml"), "suite", options, lambda *_: None)
        for pipeline, one in checked.result.pipelines.items():
            print_row(name, pipeline, one.verdict, len(one.cases), phrases.magnitude(one.error))
        for problem in filter(None, [checked.result.error, *(finding.message for finding in checked.findings)]):
            print(problem)


if __name__ == "__main__":
    main()
