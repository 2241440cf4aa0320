"""Run dgd and its peers side by side, check that they agree, and print the ratios."""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import describe_machine

SUITES = {
    "speed": "the headline table, on 2,000,000 × 100",
    "shapes": "the same work on tall, wide and float32 data",
    "files": "from CSV and Parquet to a model and to predictions",
    "commands": "fit, score, predict and ingest as whole processes",
    "lake": "from partitioned Parquet to a model, a store and predictions",
    "formulas": "fits from a formula, and a prediction for one row",
    "families": "softmax, tariffs, and a cross-validated logistic path (needs R for that)",
    "judging": "the AUC, scores by group and calibration",
    "panels": "absorbed effects (needs fereg, pyfixest, hdfe-stream, and R with fixest and arrow)",
    "per_group": "a model for each of 100,000 groups (needs polars-ds)",
    "models": "penalties, other losses and standard errors",
    "robust": "quantile and Huber regression (needs R with quantreg)",
    "sparse": "categories and hashed features (needs DGD_FLIGHTS for one case)",
    "survey": "every model on shapes that nothing was tuned to, worst ratio first",
    "auto": "the solver that is chosen, beside each that can be named",
    "calls": "every other call and command, on threads, a cluster and S3 (needs SeaweedFS)",
    "spark": "the headline fits beside Spark ML (needs Java)",
    "accuracy": "correct digits on the NIST problems",
    "differential": "5,000 random hard problems, checked in extended precision",
    "further": "1,000 such problems for softmax, Gamma, Tweedie, Huber and quantile fits",
    "coverage": "how often 95% intervals hold the truth, in 2,000 samples of each kind",
    "memory": "peak memory under a cap, and growth with size",
    "disk": "a store larger than memory (needs that much free disk)",
    "scale": "the cost of a cluster, and of checkpoints",
    "faults": "kills at random moments, in jobs on stores and on a lake (about 15 minutes)",
    "s3": "a fit from object storage (needs SeaweedFS)",
}


def main() -> None:
    listing = "\n".join(f"  {name:<10} {text}" for name, text in SUITES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"suites:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suite", nargs="?", choices=SUITES, default="speed")
    parser.add_argument("--only", metavar="WORD", default="", help="run the cases named so")
    parser.add_argument("--folder", help="where to write the data (default: a temporary folder)")
    options = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="dgd-benchmark-", dir=options.folder) as folder:
        import_module(f"benchmarks.{options.suite}").run(Path(folder), options.only)


if __name__ == "__main__":
    main()
