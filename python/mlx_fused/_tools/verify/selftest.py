"""Runs the cases on the default device, and reports."""

import time
from collections.abc import Callable
from itertools import groupby

from ..._backends import Variant, default_backend, variants_of
from .arrays import DTYPES
from .case import Case
from .cases import CASES

_FAULTS_SHOWN = 20


def _faults(case: Case, variant: Variant, dtypes: list[str]) -> list[str]:
    faults = []
    for name in dtypes:
        try:
            with variant.forced():
                case.check(DTYPES[name])
        except Exception as error:  # Whatever went wrong belongs in the report.
            faults.append(
                f"{case.op}, {case.name}, {name}, {variant}: {type(error).__name__}: {error}"
            )
    return faults


def selftest(progress: Callable[[str], None]) -> int:
    """Returns the exit status."""
    start, names = time.perf_counter(), list(DTYPES)
    faults: list[str] = []
    checks = 0
    print()
    for variant in variants_of(default_backend()):
        for op, cases in groupby(CASES, lambda case: case.op):
            faults_before, checks_before = len(faults), checks
            for index, case in enumerate(cases):
                progress(f"{op}, {variant}: {case.name}")
                # Metal compiles a pipeline for each dtype and set of options. To keep that short,
                # an op's first case runs in every dtype, and the others take them in turn.
                dtypes = [names[index % len(names)]] if index else names
                faults += _faults(case, variant, dtypes)
                checks += len(dtypes)
            progress("")
            failed = len(faults) - faults_before
            verdict = f"{failed} FAILED" if failed else "ok"
            print(
                f"{op:<17}{variant!s:<9}{checks - checks_before:>4} checks  {verdict}", flush=True
            )

    for fault in faults[:_FAULTS_SHOWN]:
        print(f"\nFAILED {fault}")
    if len(faults) > _FAULTS_SHOWN:
        print(f"\n... and {len(faults) - _FAULTS_SHOWN} more")
    seconds = time.perf_counter() - start
    print(f"\n{checks - len(faults)} passed, {len(faults)} failed in {seconds:.0f} s")
    if faults:
        print(
            "Do not rely on mlx-fused on this device. Please put all of the above in a bug report."
        )
    return 1 if faults else 0
