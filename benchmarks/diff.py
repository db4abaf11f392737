"""Times a first `diff` against a bare json.loads of both sets of headers. Exits 1 at three times or more.

    python benchmarks/diff.py [OLD_FOLDER NEW_FOLDER]

With no folders it writes two NVFP4 MoEs, of about 147,000 and 129,000 tensors, with holes for weights.
"""

import shutil
import sys

from plan_speed import BARE_LOADS, SPARKSERVE, measure, written
from scratch import open_scratch

TARGET = 3
RUNS = 5


def main(scratch):
    old, new = sys.argv[1:] or (written(scratch / "old", 256), written(scratch / "new", 224))
    diff = [SPARKSERVE, "diff", old, new]
    python, _ = measure([sys.executable, "-c", "pass"], runs=RUNS)
    loads = sum(measure([sys.executable, "-c", BARE_LOADS, side], runs=RUNS)[0] for side in (old, new)) - python
    first, peak = measure(diff, lambda: shutil.rmtree(scratch / "CACHE", ignore_errors=True), RUNS)
    repeated, _ = measure(diff, runs=RUNS)
    print(f"json.loads of both  {loads:.2f} s")
    print(f"first diff          {first:.2f} s, {first / loads:.2f} times that (target: under {TARGET}), {peak:.0f} MB")
    print(f"repeated diff       {repeated:.2f} s")
    return int(first / loads >= TARGET)


if __name__ == "__main__":
    with open_scratch() as folder:
        sys.exit(main(folder))
