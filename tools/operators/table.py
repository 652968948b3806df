"""Writes docs/guide/operators.md from a sweep's results."""

import textwrap
from collections import Counter

Results = dict[str, dict]  # by operator: its family, and a verdict for each case


def judged(result: dict) -> list[dict]:
    return [case for case in result["cases"] if case["verdict"] != "skipped"]


def fallbacks(result: dict) -> list[str]:
    return sorted(
        {name.removeprefix("aten.").removesuffix(".default") for case in judged(result) for name in case["fallbacks"]}
    )


def summary(results: Results) -> str:
    verdicts = Counter(case["verdict"] for result in results.values() for case in result["cases"])
    general = [result for result in results.values() if result["family"] == "general" and judged(result)]
    whole = sum(not fallbacks(result) for result in general)
    return (
        f"{verdicts['right']:,} samples are right, {verdicts['wrong']} wrong and {verdicts['crash']} crash; "
        f"{verdicts['skipped']:,} are skipped because PyTorch's own `aot_eager` doesn't match eager on them. "
        f"Outside linear algebra, FFT, sparse and special functions, {whole} of {len(general)} operators "
        f"({whole / max(len(general), 1):.1%}) compile with no fallback in any sample."
    )


def page(results: Results, known: int, command: str, torch_version: str) -> str:
    tested = {name: result for name, result in sorted(results.items()) if judged(result)}
    lines = [
        "# Operators",
        "",
        "An operator that castiron has no kernel for is a *fallback*: PyTorch runs it in the middle of the compiled",
        "program, with the same result but no fusion. `castiron.explain` lists a program's fallbacks, and the option",
        "`strict` makes each an error.",
        "",
        f"This page is written by a run of PyTorch {torch_version}'s operator samples (OpInfo): three for each",
        "operator in float32, bfloat16, int64 and bool, taking turns at contiguous and not, static and dynamic,",
        "forward and gradient. Others mix dtypes, write in place or to `out`, or are calls that eager refuses: its",
        "`error_inputs`, and dtypes that an operator doesn't take. Such a call is right if it raises an error that",
        "doesn't blame castiron.",
        "",
        f"    {command}",
        "",
        textwrap.fill(f"It ran {len(results)} of the {known} operators that have samples. {summary(results)}", 120),
        "",
        "## With a fallback",
        "",
        "| Operator | Family | Samples with a fallback | What PyTorch runs |",
        "| --- | --- | --- | --- |",
    ]
    for name, result in sorted(tested.items(), key=lambda item: item[1]["family"] != "general"):
        if names := fallbacks(result):
            share = f"{sum(bool(case['fallbacks']) for case in judged(result))} of {len(judged(result))}"
            lines.append(f"| `{name}` | {result['family']} | {share} | {', '.join(f'`{x}`' for x in names)} |")
    whole = ", ".join(f"`{name}`" for name, result in tested.items() if not fallbacks(result))
    return "\n".join([*lines, "", "## Compiled whole", "", textwrap.fill(whole, 120), ""])
