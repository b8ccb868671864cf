"""The result row: each column's name, type and meaning.

The Polars struct, the SQL macros and the table in the docs all come from here.
"""

from typing import Literal, NamedTuple


class ResultColumn(NamedTuple):
    name: str
    kind: Literal["count", "number", "text"]
    meaning: str


def _describe_inference_columns(term: str) -> list[ResultColumn]:
    return [
        ResultColumn(f"{term}_se", "number", f"standard error of the {term}"),
        ResultColumn(f"{term}_t", "number", f"t statistic of the {term} against 0"),
        ResultColumn(f"{term}_p", "number", "its two-sided p-value"),
        ResultColumn(f"{term}_low", "number", f"lower end of the {term}'s confidence interval"),
        ResultColumn(f"{term}_high", "number", "upper end of that interval"),
    ]


RESULT_SCHEMA = (
    ResultColumn("n", "count", "rows used"),
    ResultColumn("n_dropped", "count", "rows dropped"),
    ResultColumn("df", "count", "degrees of freedom of the t tests, never below 0"),
    ResultColumn(
        "intercept", "number", "fitted y at x = 0; null through the origin and with `absorb`"
    ),
    ResultColumn("slope", "number", "change in fitted y per unit of x; null with `x=None`"),
    *_describe_inference_columns("intercept"),
    *_describe_inference_columns("slope"),
    ResultColumn("r2", "number", "R²: uncentred through the origin, within with `absorb`"),
    ResultColumn("adj_r2", "number", "R² adjusted for degrees of freedom"),
    ResultColumn("sigma", "number", "residual standard error"),
    ResultColumn("ss_total", "number", "total sum of squares, about the same centre as R²"),
    ResultColumn("ss_explained", "number", "explained sum of squares"),
    ResultColumn("ss_residual", "number", "residual sum of squares"),
    ResultColumn("x_mean", "number", "mean of x over the rows used, after any log"),
    ResultColumn("y_mean", "number", "mean of y over the rows used, after any log"),
    ResultColumn("x_sd", "number", "sample standard deviation of x, after any log"),
    ResultColumn("intercept_slope_cov", "number", "covariance of the intercept and the slope"),
    ResultColumn("status", "text", "`ok`, or why some statistics are null"),
)

RESULT_COLUMNS = tuple(entry.name for entry in RESULT_SCHEMA)

# The statistics of each term in `tidy`, and of each control in the result's `controls`.
TERM_STATISTICS = ("estimate", "se", "t", "p", "low", "high")

STATUSES = {
    "nonpositive_y": "log y met a y ≤ 0; filter those rows out on purpose, or fit y itself",
    "too_few_rows": "no residual degree of freedom",
    "no_reference": "the group has no row of the reference category",
    "constant_x": "x does not vary",
    "collinear_x": "x is perfectly collinear with the controls and fixed effects",
    "constant_y": "y does not vary",
    "imprecise": "rounding leaves the coefficients fewer than 4 correct digits",
    "perfect_fit": "the residuals are at the level of rounding",
    "no_inference": "the standard errors are undefined or lost in rounding",
    "ok": "the slope has its full inference",
}
