"""Made-up results of the shapes that reports must draw."""

import random

from harness.results import (
    CaseInfo,
    CaseResult,
    Choice,
    CostlyNode,
    Divergence,
    Finding,
    ModuleError,
    PipelineResult,
    Place,
    Results,
    Segment,
    Site,
    SuiteResult,
    WerSummary,
    WordErrors,
)

SUITE = "whisper-tiny"
TOLERANCE = 5e-4
CLIPS = {
    "en_1": ("en", "The quick brown fox jumps over the lazy dog."),
    "en_2": ("en", "Please call me tomorrow morning."),
    "zh_1": ("zh", "今天天气很好。"),
    "ar_1": ("ar", "مرحبا بكم في المدينة"),
}
PIPELINES = {
    "native": "stock generate(), adapter attached",
    "merged": "LoRA merged, saved and loaded",
    "manual": "our loop over torch graphs",
    "onnx": "our loop over ONNX Runtime",
}


def passing(clips=CLIPS, steps=23):
    cases = {
        case: CaseInfo(
            language=language,
            seconds=2.0,
            reference_text=text.lower().rstrip(".。"),
            golden_text=text,
            rerun=f"pytest -m equivalence -k {case}",
        )
        for case, (language, text) in clips.items()
    }
    cases["probe:silence"] = CaseInfo(probe=True, description="One second of silence")
    suite = SuiteResult(
        model="openai/whisper-tiny",
        settings={"generate": {"num_beams": 1}},
        artefacts={"onnx": {"encoder_model.onnx": "ab12" * 16}},
        cases=cases,
        pipelines={name: _pipeline(name, cases, steps) for name in PIPELINES},
    )
    return Results(verdict="pass", suites={SUITE: suite}, environment={"torch": "2.13.0"}, seconds=12.5)


def without_golden(wer):
    results = passing()
    suite = results.suites[SUITE]
    for case in suite.cases.values():
        case.golden_text = None
    for pipeline in suite.pipelines.values():
        counts = WordErrors(substitutions=round(100 * wer), words=100)
        pipeline.wer, pipeline.wer_overall = wer, WerSummary(counts=counts, wer=wer)
    return results


def broken_step(results=None):
    """`manual` goes wrong at its second step, and `onnx` with it."""
    results = results or passing()
    suite = results.suites[SUITE]
    results.verdict = suite.verdict = "fail"
    texts = {
        "en_2": "Please call me to morrow morning.",
        "zh_1": "今天天汽很好。",
        "ar_1": "مرحبا بك في المدينة",
    }
    message = (
        "the decoder's cached step differs from native\n"
        'step 1 of 23, after " Please": logit error 2.9 (tolerance 0.0005); encoder and prefill agree\n'
        "Only later steps differ: look at position ids and the cache wiring."
    )
    for name, follows in (("manual", None), ("onnx", "manual")):
        pipeline = suite.pipelines[name]
        pipeline.verdict, pipeline.follows, pipeline.error, pipeline.headroom = "fail", follows, 2.9, 1.7e-4
        for case, text in texts.items():
            pipeline.cases[case] = CaseResult(
                status="fail",
                text=text,
                stop="eos",
                stage="step",
                step=1,
                message=message,
                error=2.9,
                tolerance=TOLERANCE,
                step_errors=[4e-5, *(2.9 / (1 + step % 5) for step in range(22))],
                stage_errors={"encoder": 2e-5, "prefill": 4e-5, "step": 2.9},
                divergence=_divergence(),
                word_errors=WordErrors(substitutions=1, insertions=1, words=5),
            )
        counts = WordErrors(substitutions=3, insertions=3, words=20)
        pipeline.wer = counts.rate
        pipeline.wer_overall = WerSummary(counts=counts, wer=counts.rate, change=0.3, interval=(0.1, 0.4))
        results.findings.append(
            Finding(
                suite=SUITE,
                pipeline=name,
                case="en_2",
                stage="step",
                step=1,
                message=message,
                cases=list(texts),
                follows=follows,
            )
        )
    return results


def with_segments(native, onnx):
    """The clip `long`, from (start, end, text). `onnx` fails at `timing`, and the runtime `app` has only text."""
    results = passing({"long": ("en", "".join(text for _, _, text in native))})
    suite = results.suites[SUITE]
    suite.cases["long"].seconds = native[-1][1]
    for name, pipeline in suite.pipelines.items():
        result = pipeline.cases["long"]
        spoken = onnx if name == "onnx" else native
        result.segments = [Segment(start=start, end=end, text=text) for start, end, text in spoken]
        result.text = "".join(segment.text for segment in result.segments)
    suite.pipelines["app"] = PipelineResult(cases={"long": CaseResult(text=suite.cases["long"].golden_text)})
    failed = suite.pipelines["onnx"].cases["long"]
    failed.status, failed.stage, failed.message = "fail", "timing", "the same tokens get other times"
    results.verdict = suite.verdict = suite.pipelines["onnx"].verdict = "fail"
    results.findings = [Finding(suite=SUITE, pipeline="onnx", case="long", stage="timing", message=failed.message)]
    return results


def site(modules, first, second=None):
    """Every seventh module has no tensor to compare, the first has no error, and those from `first` on differ."""
    noise = random.Random(modules)
    names = [f"model.decoder.layers.{index // 5}.sublayer_{index % 5}" for index in range(modules)]
    errors = [
        None if index % 7 == 6 else noise.uniform(0.3, 3) * (1 if index < first else 3000) * bool(index)
        for index in range(modules)
    ]
    return Site(
        module=names[first],
        node=f"/{names[first].replace('.', '/')}/MatMul",
        file="decoder_with_past_model.onnx",
        cause="Its weight is the checkpoint's, transposed.",
        second=None if second is None else Place(module=names[second]),
        errors=[ModuleError(module=name, over_noise=error) for name, error in zip(names, errors, strict=True)],
        threshold=30.0,
    )


def diagnosed():
    """Three findings: a site and a second fault among 1000 modules, a range among ten, and what to keep in float."""
    results = broken_step()
    exact, ranged = results.findings
    exact.site = site(1000, first=400, second=990)
    errors = site(10, first=7).errors
    ranged.site = Site(between=(errors[5].module, errors[7].module), errors=errors, threshold=30.0)
    nodes = [
        CostlyNode(module=f"model.encoder.layers.{layer}.fc2", node=node, file="encoder_model_int8.onnx", **measured)
        for layer, node, measured in [
            (3, "/layers.3/fc2/MatMul_quant", {"kl": 0.021, "added_bytes": 1_769_472}),
            (0, None, {"kl": 0.00042, "added_bytes": 3_538_944}),
        ]
    ]
    over = Finding(suite=SUITE, pipeline="onnx", stage="encoder", message="it is over its budget", keep_in_float=nodes)
    results.findings.append(over)
    return results


def unchecked():
    error = "there is no golden\nRecord one with `equiv check --update`."
    return Results(verdict="error", suites={SUITE: SuiteResult(verdict="error", error=error)})


def with_text_everywhere(text):
    """A failure in which every string that a user can influence is `text`."""
    choices = [Choice(id=1, token=text, logit=float("-inf"))]
    divergence = Divergence(step=0, after=text, native=choices, candidate=choices, gap=1.0)
    summary = WerSummary(counts=WordErrors(deletions=1, words=2), wer=0.5)
    outcome = CaseResult(
        status="fail", text=text, stop=text, message=text, divergence=divergence, word_errors=summary.counts
    )
    pipeline = PipelineResult(
        verdict="fail",
        description=text,
        precision=text,
        follows=text,
        wer_overall=summary,
        wer_by_language={text: summary},
        measures={text: 1.0},
        not_checked=[text],
        cases={text: outcome},
    )
    texts = ("description", "language", "source_text", "reference_text", "saved_input", "rerun")
    suite = SuiteResult(
        verdict="fail",
        error=text,
        model=text,
        settings={text: text},
        notes=[text],
        stand_ins=[text],
        artefacts={text: {text: text}},
        clip_files={text: text},
        cases_digest=text,
        rerun_folder=text,
        cases={text: CaseInfo(golden_text=f"{text} {text}", **dict.fromkeys(texts, text))},
        pipelines={text: pipeline},
    )
    finding = Finding(suite=text, pipeline=text, case=text, stage="text", message=f"{text}\n{text}", follows=text)
    place = dict.fromkeys(("module", "node", "file"), text)
    finding.site = Site(**place, second=Place(**place), errors=[ModuleError(module=text, over_noise=1.0)])
    finding.keep_in_float = [CostlyNode(**place, kl=1.0, added_bytes=1)]
    return Results(verdict="fail", findings=[finding], suites={text: suite}, environment={text: text})


def _pipeline(name, cases, steps):
    noise = random.Random(name)
    summary = WerSummary(counts=WordErrors(words=20), wer=0.0, change=0.0, interval=(0.0, 0.0))
    pipeline = PipelineResult(
        description=PIPELINES[name],
        wer=0.0,
        wer_overall=summary,
        wer_by_language={info.language: summary for info in cases.values() if info.language},
        seconds=3.2,
        computed=len(cases),
    )
    for case, info in cases.items():
        result = pipeline.cases[case] = CaseResult(text=info.golden_text, stop="eos")
        if name != "native":
            result.step_errors = [noise.uniform(1e-5, 1e-4) for _ in range(steps)]
            result.error, result.tolerance = max(result.step_errors), TOLERANCE
            pipeline.error, pipeline.headroom = 1e-4, 5.0
    return pipeline


def _divergence():
    def choices(*tokens):
        return [Choice(id=100 + len(token), token=token, logit=20.0 - rank) for rank, token in enumerate(tokens)]

    return Divergence(
        step=3,
        after=" Please call me",
        native=choices(" tomorrow", " to", " today", " Tomorrow", ","),
        candidate=choices(" to", " tomorrow", " today", ",", " Tomorrow"),
        gap=1.0,
    )
