"""Draw the first table of docs/benchmarks.md as docs/benchmarks.png."""

from pathlib import Path

import altair as alt

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def read_speedups():
    table = next(part for part in PAGE.read_text("utf-8").split("\n\n") if part.startswith("|"))
    for line in table.replace("`", "").splitlines()[2:]:
        data, call, _, peer, _, speed_up, *_ = (cell.strip() for cell in line.split("|")[1:])
        ratio = float(speed_up.strip("*"))
        description = f"{call}; {data}"
        yield dict(case=description, ratio=ratio, note=f"{ratio:.1f}× {peer}")


if __name__ == "__main__":
    values = list(read_speedups())
    scale = alt.Scale(domain=[0, 1.5 * max(value["ratio"] for value in values)], nice=False)
    base = alt.Chart(alt.Data(values=values), width=420).encode(
        x=alt.X("ratio:Q", title="times as fast as the best peer (dashed: level)", scale=scale),
        y=alt.Y("case:N", title=None, sort=None, axis=alt.Axis(labelLimit=420, ticks=False)),
    )
    level = alt.Chart().mark_rule(strokeDash=[4, 3]).encode(x=alt.datum(1))
    notes = base.mark_text(align="left", dx=6).encode(text="note:N")
    chart = base.mark_bar(color="#0072B2") + notes + level
    chart.configure_axis(grid=False).save(PAGE.with_suffix(".png"), scale_factor=1.5)
