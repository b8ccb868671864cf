"""Paper tables through maketables, against the table that it makes of pyfixest's fits."""

import docx
import maketables
import pyfixest
import pytest
from references import load_wooldridge

import slopewise as sw


@pytest.fixture(scope="module")
def wages():
    return load_wooldridge("wage1").select("wage", "educ", "exper", "female", "numdep", "tenure")


def test_the_table_equals_that_of_pyfixest(wages):
    frame = wages.to_pandas()
    fits = [
        sw.fit(wages, "wage", "educ"),
        sw.fit(wages, "wage", "educ", absorb="numdep", se="hc1"),
        sw.fit(
            wages,
            "wage",
            "educ",
            controls="exper",
            absorb=["numdep", "female"],
            cluster="tenure",
            se="cr1",
        ),
    ]
    reference_fits = [
        pyfixest.feols("wage ~ educ", frame),
        pyfixest.feols("wage ~ educ | numdep", frame, vcov="HC1"),
        pyfixest.feols("wage ~ educ + exper | numdep + female", frame, vcov={"CRV1": "tenure"}),
    ]
    options = dict(
        coef_fmt="b:.6f* (se:.6f) [ci95l:.4f, ci95u:.4f]", model_stats=["N", "r2_within"]
    )
    found, expected = (maketables.ETable(f, **options).df for f in (fits, reference_fits))
    assert found.drop(index="fe").to_csv() == expected.drop(index="fe").to_csv()
    assert found.loc["fe"].T.to_dict("list") == dict(female=list("--x"), numdep=list("-xx"))


def test_latex_word_and_html(wages, tmp_path):
    table = maketables.ETable([sw.fit(wages, "wage", "educ", log="y", se="hc3")])
    table.save("docx", str(tmp_path / "t.docx"), show=False)
    cells = docx.Document(tmp_path / "t.docx").tables[0]._cells
    word = " ".join(cell.text for cell in cells)
    for text in (table.make("tex"), table.make("gt").as_raw_html(), word):
        assert all(words in text for words in ("log(wage)", "0.083", "0.186", "526", "HC3"))


def test_several_groups_raise(wages):
    with pytest.raises(sw.SlopewiseError, match="a fit of one group, and this has 2"):
        maketables.ETable([sw.fit(wages, "wage", "educ", by="female")])
