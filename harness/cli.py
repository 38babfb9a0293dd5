"""The `equiv` command."""

import argparse
import io
import math
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

from harness.errors import CannotCheckError, explain
from harness.execution.cache import Cache, default_root
from harness.export import export_suite
from harness.files import relative, write_atomically
from harness.gate import check_suite
from harness.goldens import record_goldens
from harness.init import add_suite, converted_nearby
from harness.judge.suite import Checked
from harness.progress import ProgressDisplay
from harness.publish import Run
from harness.release_files import missing_previews, read_results, results_file
from harness.report.releases import compare_releases
from harness.report.releases_view import PAGE, format_comparison, render_comparison
from harness.report.terminal import format_error, format_finding
from harness.suite.config import CONFIG_NAME, FOLDER_RUNTIMES, Config, config_from_flags, load_config
from harness.suite.flags import add_suite_flags, as_flags, suite_table
from harness.suite.options import WHOLE, Options, Selection
from harness.switches import SWITCHES
from harness.wording import count, nearest, printable

_EXIT_CODES = {"pass": 0, "fail": 1, "error": 2}
_INTERRUPTED = 130
Check = Callable[[Config, str, Options, ProgressDisplay], Checked]


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a share such as 0.01, which is one point of WER, not {text!r}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="equiv",
        description="Checks that the model you ship is the model you trained.",
        epilog="Exit status: 0 equivalent, 1 not equivalent, 2 could not be checked.",
    )
    parser.add_argument("--version", action="version", version=f"equiv {version('equivalence-harness')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], int], description: str, *switches: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(run.__name__, help=description, description=description, allow_abbrev=False)
        sub.set_defaults(run=run)
        for name in switches:
            sub.add_argument(f"--{name}", **SWITCHES[name])
        return sub

    checking = command(check, "run the gate, from a file or from flags", *SWITCHES)
    checking.add_argument("--case", action="append", metavar="ID", help="run only this case or probe")
    exporting = command(export, "write a merged checkpoint and ONNX graphs, once they pass", *SWITCHES)
    exporting.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    for sub in (checking, exporting):
        sub.add_argument("--suite", metavar="NAME", help="run only this suite of the file")
    starting = command(init, f"write a suite from flags to {CONFIG_NAME}", "config")
    starting.add_argument("--suite", metavar="NAME", help="its name (default: the model's)")
    for sub in (checking, exporting, starting):
        add_suite_flags(sub)
    accepting = command(accept, "record goldens from a finished run", "config", "accept-regression")
    accepting.add_argument("results", nargs="?", type=Path, help="results.json or its folder (default: reports)")
    comparing = command(compare, "say whether one release is worse than another, from results", "config", "no-audio")
    comparing.epilog = "Exit status: 0 no worse, 1 WER rose overall or in a language, 2 could not be compared."
    for side in ("old", "new"):
        comparing.add_argument(side, type=Path, metavar=side.upper(), help="its results.json or report folder")
    comparing.add_argument(
        "--max-wer-increase", type=_share, default=0.0, metavar="SHARE", help="0.01 is one point (default: 0)"
    )
    comparing.add_argument("--report", type=Path, metavar="DIR", help=f"where {PAGE} goes (default: beside NEW)")
    command(cache, "show the cache's place and size").add_argument("--clear", action="store_true", help="empty it")
    return parser


def _config_file(arguments: argparse.Namespace) -> Path:
    """From a subfolder too, unless the command makes a suite of its own."""
    if arguments.config or getattr(arguments, "model", None):
        return Path(arguments.config or CONFIG_NAME)
    found = (folder / CONFIG_NAME for folder in (Path(), *Path.cwd().parents) if (folder / CONFIG_NAME).exists())
    return next(found, Path(CONFIG_NAME))


def _config(arguments: argparse.Namespace) -> Config:
    if not (table := suite_table(arguments)):
        return load_config(_config_file(arguments))
    if arguments.config or not {"model", "clips"} <= set(table):
        raise CannotCheckError(
            f"{as_flags(arguments)[0]}: flags make a suite of their own, which needs --model and --clips. "
            f"They do not change a suite of {arguments.config or CONFIG_NAME}: set the key there."
        )
    if arguments.update:
        raise CannotCheckError("--update: a suite from flags has no golden. Write it to a file with `equiv init`.")
    return config_from_flags(table)


def _gate(arguments: argparse.Namespace, check_one: Check, only_one: bool = False) -> int:
    options = Options.from_switches(vars(arguments), _config_file(arguments).parent, as_flags(arguments))
    run = Run(options.report)
    try:
        config = _config(arguments)
        names = [arguments.suite] if arguments.suite else list(config.suites)
        if names[0] not in config.suites:
            raise CannotCheckError(f"--suite: there is no {names[0]!r}{nearest(names[0], list(config.suites))}")
        if only_one and len(names) > 1:
            raise CannotCheckError(f"{config.file} has several suites ({', '.join(names)}). Choose one with --suite.")
        with closing(ProgressDisplay(sys.stderr)) as progress:
            checked = {name: check_one(config, name, options, progress) for name in names}
        results, closing_lines = run.finish(config, options, checked)
    except Exception as error:
        run.abandon(explain(error))
        raise
    for finding in results.findings:
        print(format_finding(finding), end="\n\n")
    print(*closing_lines, sep="\n")
    return _EXIT_CODES[results.verdict]


def check(arguments: argparse.Namespace) -> int:
    selection = Selection(frozenset(arguments.case)) if arguments.case else WHOLE
    return _gate(arguments, partial(check_suite, selection=selection), only_one=bool(arguments.case))


def export(arguments: argparse.Namespace) -> int:
    out = arguments.out
    status = _gate(arguments, lambda config, name, *rest: export_suite(config, name, out, *rest), only_one=True)
    print(f"Wrote {out}" if (out / "onnx").exists() else f"Nothing was written to {out}")
    return status


def init(arguments: argparse.Namespace) -> int:
    file = _config_file(arguments)
    name, found = add_suite(file, suite_table(arguments), arguments.suite)
    cases = count(len(found.cases), "case")
    print(f"Wrote the suite {name} to {file}: {cases} through {', '.join(found.pipelines)}.")
    if not any(getattr(arguments, key) for key in ("onnx", "merged", *FOLDER_RUNTIMES)):
        for folder, key in converted_nearby().items():
            print(printable(f'{folder} looks converted for {key}. To check it, add to the suite: {key} = "{folder}"'))
    where = f" --config {shlex.quote(str(file))}" if arguments.config else ""
    print(f"Record its golden with:\n  equiv check --update{where}")
    return 0


def accept(arguments: argparse.Namespace) -> int:
    config = load_config(_config_file(arguments))
    results = read_results(arguments.results or config.root / "reports")
    said, recorded_all = record_goldens(config, results, arguments.accept_regression)
    print(*said, sep="\n")
    return 0 if recorded_all else 1 if results.findings else 2


def compare(arguments: argparse.Namespace) -> int:
    if arguments.report and arguments.report.is_file():
        raise CannotCheckError(f"--report: {arguments.report} is a file. Give a folder.")
    if arguments.config and not Path(arguments.config).is_file():
        raise CannotCheckError(f"--config: {arguments.config} is not a file.")
    comparison = compare_releases(read_results(arguments.old), read_results(arguments.new), arguments.max_wer_increase)
    if arguments.no_audio:
        comparison.set_previews({(suite.name, clip.id): None for suite in comparison.suites for clip in suite.changed})
    else:
        comparison.set_previews(missing_previews(comparison, _config_file(arguments)))
    page = (arguments.report or results_file(arguments.new).parent) / PAGE
    html = render_comparison(comparison, str(arguments.old), str(arguments.new))
    write_atomically(page, html.encode(errors="backslashreplace"), durable=False)
    print(format_comparison(comparison, relative(page)))
    return _EXIT_CODES[comparison.verdict]


def cache(arguments: argparse.Namespace) -> int:
    store = Cache(default_root())
    if arguments.clear:
        store.prune(cap=0)
    print(f"{default_root()}: {store.size() / 1e9:.2f} GB")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Transcripts come in any script, and a log's encoding may lack it.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(arguments.run(arguments))
    except Exception as error:
        print(format_error(explain(error)), file=sys.stderr)
        return _EXIT_CODES["error"]
    except KeyboardInterrupt:
        print("Interrupted. Finished work is in the cache.", file=sys.stderr)
        return _INTERRUPTED
