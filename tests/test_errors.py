"""Errors carry their parameter and value, and survive pickling."""

import pickle
import threading

import pytest
from lakes import B

import slopewise as sw
from slopewise.cli.error_messages import format_with_flags
from slopewise.errors import Option


@pytest.mark.parametrize(
    ("options", "parameter", "value"),
    [
        (dict(se="hc9"), "se", "hc9"),
        (dict(se="hac"), "se", "hac"),
        (dict(lags=2), "lags", 2),
        (dict(level=95), "level", 95),
        (dict(absorb=["a", "b", "c"]), "absorb", ("a", "b", "c")),
        (dict(where="x >"), "where", "x >"),
        (dict(per="year"), "per", "year"),
        (dict(by="missing"), None, None),
    ],
)
def test_error_has_parameter_and_value(options, parameter, value):
    with pytest.raises(sw.SlopewiseError) as raised:
        sw.fit(B, "y", "x", **options)
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert (error.parameter, error.value) == (parameter, value)
        assert str(error) == str(raised.value)
        assert format_with_flags(error) == format_with_flags(raised.value)


def test_subclass_keeps_its_message_when_pickled():
    error = pickle.loads(pickle.dumps(sw.SourceChangedError("a.csv")))
    assert type(error) is sw.SourceChangedError
    assert str(error) == "a.csv changed since it was first read; fit it again"


def test_unpicklable_value_becomes_its_repr():
    lock = threading.Lock()
    error = pickle.loads(pickle.dumps(sw.SlopewiseError(t"{Option('where', lock)} is not valid")))
    assert (error.parameter, error.value) == ("where", repr(lock))


def test_each_interface_has_its_own_syntax():
    advice = t"give {Option('by', ['a b', 'c'])} or {Option('order_by')}"
    error = sw.SlopewiseError(t"{Option('min_rows', 0)} is below {1000:,} in {'se=1'!r}; {advice}")
    assert str(error) == "min_rows=0 is below 1,000 in 'se=1'; give by=['a b', 'c'] or order_by"
    expected = "--min-rows 0 is below 1,000 in 'se=1'; give --by 'a b' c or --order-by"
    assert format_with_flags(error) == expected
