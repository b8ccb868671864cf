"""Run a formula on SQL text, and schedule its named values into stages of SQL."""

import re
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from slopewise.engines.sqltext import Sql, SqlOps, to_literal
from slopewise.formulas.precision import FOUR_DIGITS, ROUNDING, UNDERFLOW_THRESHOLD

type Columns = Mapping[str, Sql | float]

# Constants that slr.sql defines as macros: name, value and comment.
CONSTANTS = (
    ("rounding", ROUNDING, "The relative error of a few roundings: 4 times 2^-52."),
    ("four_digits", FOUR_DIGITS, "A statistic must exceed its error bound by this factor."),
    ("underflow_threshold", UNDERFLOW_THRESHOLD, "A smaller sum of squares has lost digits."),
)
_CONSTANT_CALLS = {str(to_literal(value)): f"_slr_{name}()" for name, value, _ in CONSTANTS}
_CONSTANT_CALLS[str(to_literal(FOUR_DIGITS * ROUNDING))] = "(_slr_four_digits() * _slr_rounding())"

# A reference in traced text: the name, and the precedence that its context requires.
_REFERENCE = re.compile(r"@(\w+):(\d)")
# A constant, or a reference with at most a sign or abs(), costs less to repeat than to bind.
_CHEAP = re.compile(r"[^@]*|(-|abs\()?@\w+:\d\)?")


class _Reference(Sql):
    def __init__(self, name: str) -> None:
        super().__init__(f"@{name}:0")
        self.name = name

    def parenthesize(self, precedence: int) -> str:
        return f"@{self.name}:{precedence}"


def _find_references(*values: object) -> list[str]:
    return [match[1] for value in values for match in _REFERENCE.finditer(str(value))]


def wrap_text(text: str, indent: int) -> str:
    """Wrap to 100 columns, for a position in a template that is already indented."""
    margin = " " * indent
    return textwrap.fill(
        text,
        100,
        initial_indent=margin,
        subsequent_indent=margin + "    ",
        break_on_hyphens=False,
        break_long_words=False,
    ).lstrip()


def format_columns(
    columns: Columns, pattern: str = "{value} as {name}", indent: int = 12, reference: str = r"\1"
) -> str:
    """A line for each column."""

    def format_column(name: str, value: Sql | float) -> str:
        text = _REFERENCE.sub(reference, str(to_literal(value)))
        text = re.sub(
            r"\d[\d.]*e-?\d+", lambda match: _CONSTANT_CALLS.get(match[0], match[0]), text
        )
        return name if text == name else wrap_text(pattern.format(name=name, value=text), indent)

    return f",\n{' ' * indent}".join(format_column(*item) for item in columns.items())


@dataclass
class Schedule:
    """Stages of values, each computed from the inputs and earlier stages. The last is output."""

    inputs: list[str]
    stages: list[dict[str, Sql]]

    def format_query(self, source: str, keys: str = "group_key") -> str:
        """Nested selects, of which the planner drops the unused columns. `keys` pass through."""
        *stages, outputs = self.stages
        selects = [
            wrap_text(f"select {', '.join(dict.fromkeys([*keys.split(', '), *self.inputs]))}", 4)
        ]
        selects += [f"select *,\n        {format_columns(stage, indent=8)}" for stage in stages]
        selects.append(
            f"select {wrap_text(keys, 11)},\n        {format_columns(outputs, indent=8)}"
        )
        opening = wrap_text("from ( " * len(stages) + f"from ( from {source}", 4).replace("( ", "(")
        return opening + "\n    " + "\n    ) ".join(selects)

    def format_lambdas(self, records: str) -> str:
        """Nested list_transform calls. Each copies its struct, so dead fields are dropped."""
        lambdas, fields = [], list(self.inputs)
        for index, stage in enumerate(self.stages, 1):
            later = _find_references(*(v for later in self.stages[index:] for v in later.values()))
            live = [name for name in fields if name in later]
            if len(fields) < 1.5 * len(live):
                opening, fields = "struct_update(_s,", [*fields, *stage]
            else:
                kept = ", ".join(f"{name}~:=~_s['{name}']" for name in live)
                opening = "struct_pack(" + (kept and f"\n        {wrap_text(kept, 8)},")
                opening, fields = opening.replace("~", " "), [*live, *stage]
            body = format_columns(stage, "{name} := {value}", 8, r"_s['\1']")
            lambdas.append(f"    lambda _s: {opening}\n        {body}\n    ))")
        opening = wrap_text("list_transform( " * len(lambdas) + f"{records},", 4).replace("( ", "(")
        return opening + "\n" + ",\n".join(lambdas)


class Trace(SqlOps):
    """Ops that record each named value, so that SQL computes it once."""

    def __init__(self) -> None:
        self.bindings: dict[str, Sql] = {}
        self.input_names: set[str] = set()
        # Arguments of macros, which DuckDB would paste several times if they were inlined.
        self.pinned: set[str] = set()

    def read(self, name: str) -> Sql:
        """An input column."""
        if name in self.bindings:
            raise ValueError(f"input {name!r} has the name of an intermediate value")
        self.input_names.add(name)
        return _Reference(name)

    def named(self, name: str, value: Sql | float, /) -> Sql:  # type: ignore[override]
        value = to_literal(value)
        if isinstance(value, _Reference):
            return value
        for other_name, other in self.bindings.items():
            if other.text == value.text:
                return _Reference(other_name)
            if other.text.startswith("case "):  # a complete expression wherever it occurs
                value = Sql(value.text.replace(other.text, f"@{other_name}:0"), value.precedence)
        unique, count = name, 1
        while unique in self.bindings or unique in self.input_names:
            unique = f"{name}_v{(count := count + 1)}"
        self.bindings[unique] = value
        return _Reference(unique)

    def where(self, condition: Sql | bool, then: Sql | float, otherwise: Sql | float, /) -> Sql:  # type: ignore[override]
        """As in any SQL, except that `ops.divide` becomes a macro call."""
        if isinstance(then, Sql) and then.quotient and str(to_literal(otherwise)) == "0e0":
            numerator, denominator = then.quotient
            if str(condition) == str(denominator > 0.0):
                self.pinned.update(_find_references(denominator))
                return Sql(f"_slr_divide({numerator}, {denominator})")
        return super().where(condition, then, otherwise)

    def _pin_value(self, name: str, value: Sql | float) -> Sql:
        reference = self.named(name, value)
        self.pinned.update(_find_references(reference))
        return reference

    def t_crit(self, level: Sql | float, df: Sql, /) -> Sql:
        return Sql(
            f"_slr_t_critical({self._pin_value('level', level)}, {self._pin_value('df', df)})"
        )

    def t_p(self, t: Sql, df: Sql, /) -> Sql:
        # Repeating the quotient that defines t saves a stage.
        t, df = self.bindings.get(getattr(t, "name", ""), t), self._pin_value("df", df)
        q = self._pin_value("q", Sql(f"pow({t}, 2e0)") / df)
        return Sql(
            f"_slr_t_tail({q}, {df}, {self._pin_value('t_nodes', Sql(f'_slr_t_nodes({df})'))})"
        )

    def schedule(self, outputs: Columns, computed: Collection[str] = ()) -> Schedule:
        """Drop dead values, inline cheap and single-use ones, and put the rest in few stages.

        The values named in `computed` are inputs, which an earlier query provides.
        """
        uses, inlined = Counter(_find_references(*outputs.values())), set()
        bindings = {name: value for name, value in self.bindings.items() if name not in computed}
        for name, value in reversed(bindings.items()):
            if _CHEAP.fullmatch(value.text) or (uses[name] == 1 and name not in self.pinned):
                inlined.add(name)
            repeats = uses[name] if name in inlined else min(uses[name], 1)
            uses.update(_find_references(value) * repeats)

        def expand(value: Sql) -> Sql:
            def replace(match: re.Match[str]) -> str:
                if match[1] not in inlined:
                    return match[0]
                return expand(bindings[match[1]]).parenthesize(int(match[2]))

            return Sql(_REFERENCE.sub(replace, value.text), value.precedence)

        depths: dict[str, int] = {}
        stages: dict[int, dict[str, Sql]] = {}
        for name in (name for name in bindings if uses[name] and name not in inlined):
            value = expand(bindings[name])
            depths[name] = 1 + max((depths.get(n, 0) for n in _find_references(value)), default=0)
            stages.setdefault(depths[name], {})[name] = value
        final = {name: expand(to_literal(value)) for name, value in outputs.items()}
        return Schedule(sorted(uses.keys() - bindings.keys()), [*stages.values(), final])


def refer_to(names: Iterable[str]) -> dict[str, Sql]:
    """Output columns that are the traced values of the same names."""
    return {name: _Reference(name) for name in names}
