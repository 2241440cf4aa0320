"""Spark ML in local mode on all cores, with its rows cached in memory beforehand."""

import os

import dask
import numpy as np
import polars as pl
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.regression import LinearRegression
from pyspark.sql import SparkSession

import dgd
from benchmarks.harness import METHOD, compare, comparison_heading, timed
from benchmarks.processes import LOOPBACK


def run(folder, only):
    print(METHOD, "The data is 2,000,000 × 100 float64. dgd streams it from zarr.")
    data = dgd.make_regression(2_000_000, 100, noise=1, random_state=0).to_zarr(folder / "d")
    X, y = dask.compute(*data.to_dask())
    pl.DataFrame(X, data.feature_names).with_columns(label=y).write_parquet(folder / "t.parquet")
    del X
    os.environ["SPARK_LOCAL_IP"] = LOOPBACK
    settings = {
        "spark.driver.memory": "10g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.local.dir": str(folder),
    }
    with SparkSession.builder.master("local[*]").config(map=settings).getOrCreate() as spark:
        spark.sparkContext.setLogLevel("ERROR")
        assembler = VectorAssembler(inputCols=data.feature_names, outputCol="features")
        rows = assembler.transform(spark.read.parquet(str(folder / "t.parquet")))
        rows = rows.select("features", "label").cache()
        rows.count()
        comparison_heading()
        for work, theirs, ours in (
            ("exact fit", "normal", "normal"),
            ("iterative fit", "l-bfgs", "gd"),
        ):
            model = LinearRegression(solver=theirs, tol=1e-12)
            model.fit(rows)  # the JVM compiles as it goes
            peer = timed(lambda model=model: np.array(model.fit(rows).coefficients))
            mine = timed(lambda ours=ours: dgd.LinearRegression(solver=ours).fit(data).coef_)
            compare(work, f"Spark ML `{theirs}`", peer, mine, 2, 1e-5)
