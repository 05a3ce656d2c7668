"""What compression gains in activation bytes and time, and what it costs in quality."""

import polars as pl

from sweeplab.analysis.intervals import means

COLUMNS = ("ratio", "activation_bytes", "dense_activation_bytes", "inference_seconds", "dense_inference_seconds")
METHOD = ("method", "fold", "fill", "d", "p", "layers", "calibration")  # The parameters that say how, not what.
GOAL = 1.5  # Times lower bandwidth.
MATCHED = 0.01  # Of the perplexity, or in accuracy.


def frontier(rows: pl.DataFrame) -> pl.DataFrame:
    """A row for each source, method and ratio. `rows` are the job's, with `source` and `method` as labels.

    Fine-tuning improves the dense model too. So a tuned model's `reference` is the trial with ratio 1 of its
    source, and without one it has none.
    """
    frames = []
    for metric in (name for name in ("perplexity", "accuracy") if name in rows and rows[name].count()):
        tuned = pl.col(f"untuned_{metric}").is_not_null() if f"untuned_{metric}" in rows else pl.lit(False)
        whole = pl.col(metric).filter(pl.col("ratio") == 1).mean().over("source")
        measured = rows.drop_nulls(metric).select(
            *("source", "method", "ratio", "activation_bytes", "inference_seconds"),
            metric=pl.lit(metric),
            quality=pl.col(metric),
            reference=pl.when(tuned).then(whole).otherwise(f"dense_{metric}"),
            bandwidth_gain=pl.col("dense_activation_bytes") / pl.col("activation_bytes"),
            speedup=pl.col("dense_inference_seconds") / pl.col("inference_seconds"),
        )
        keys = ["source", "metric", "method", "ratio"]
        quality, reference = pl.col("quality"), pl.col("reference")
        matched = quality >= reference - MATCHED if metric == "accuracy" else quality <= reference * (1 + MATCHED)
        summary = means(measured, keys, "quality", pl.exclude(*keys, "quality").mean())
        frames.append(summary.with_columns(matched=matched, reached=matched & (pl.col("bandwidth_gain") >= GOAL)))
    return pl.concat(frames) if frames else pl.DataFrame()
