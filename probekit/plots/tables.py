"""A judgement as tables for a paper. Users' names for cells and reporters stay text in every format."""

import re
from dataclasses import dataclass
from typing import Any

import pandas as pd

from probekit.phrases import interval, number
from probekit.stats.results import CellVerdict, Judgement
from probekit.stats.sentences import metric_name
from probekit.store.tables import table_text

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    # After the end of a row, these would be read as its options.
    **{sign: f"{{{sign}}}" for sign in "[*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_CSV_COLUMNS = ["cell", "measure", "role", "estimate", "low", "high", "n", "unit", "finding", "p_holm"]


@dataclass(frozen=True)
class Table:
    """`columns` gives each heading's share of the width."""

    caption: str
    columns: dict[str, float]
    rows: list[list[str]]


def verdict_table(judgement: Judgement) -> Table:
    caption = (
        "Each self-report against its best rival, with 95% intervals. p is one-sided, for being above chance "
        f"and every rival, after Holm's correction over all {len(judgement.cells)} cell(s). "
        f"The margin is {judgement.margin:g}."
    )
    columns = {"cell": 0.25, "self-report": 0.17, "best rival": 0.2, "lead": 0.16, "p": 0.08}
    return Table(caption, columns | {"verdict": 0.14}, list(map(_verdict_row, judgement.cells)))


def reporter_table(cell: CellVerdict) -> Table:
    columns = {
        "reporter": 0.35,
        "role": 0.12,
        metric_name(cell.metric): 0.25,
        "accuracy": 0.14,
        "missing": 0.14,
    }
    rows = [
        [
            name,
            one.role,
            f"{one.value:.3f} [{one.low:.3f}, {one.high:.3f}]",
            f"{one.accuracy:.3f}",
            str(one.missing),
        ]
        for name, one in cell.reporters.items()
    ]
    return Table(
        f"Chance is {cell.chance:.3f}, and the majority rate {cell.majority_rate:.3f}.", columns, rows
    )


def effect_table(judgement: Judgement) -> Table:
    columns = {
        "cell": 0.2,
        "measure": 0.3,
        "estimate": 0.11,
        "95% interval": 0.18,
        "n": 0.07,
        "finding": 0.14,
    }
    rows = [
        [
            one.cell,
            f"{one.measure} ({one.unit})" if one.unit else one.measure,
            number(one.estimate),
            interval(one.low, one.high),
            "" if one.n is None else str(one.n),
            one.finding,
        ]
        for one in judgement.effects
    ]
    return Table("Effects and manipulation checks. Their intervals are not corrected.", columns, rows)


def as_markdown(judgement: Judgement) -> str:
    def line(cells: Any) -> str:
        return "| " + " | ".join(map(_markdown, cells)) + " |"

    return "\n".join(
        "\n".join(
            [
                table.caption,
                "",
                line(table.columns),
                "|---" * len(table.columns) + "|",
                *map(line, table.rows),
                "",
            ]
        )
        for table in _filled(judgement)
    )


def as_latex(judgement: Judgement) -> str:
    def line(cells: Any) -> str:
        return " & ".join(rf"\raggedright {_latex(cell)}" for cell in cells) + r" \tabularnewline"

    lines = [r"% Needs \usepackage{booktabs,longtable}"]
    for table in _filled(judgement):
        widths = "".join(rf"p{{\dimexpr {share}\linewidth-2\tabcolsep}}" for share in table.columns.values())
        lines += [r"{\scriptsize\setlength{\tabcolsep}{3pt}", rf"\begin{{longtable}}{{{widths}}}"]
        heading = [r"\toprule", line(table.columns), r"\midrule"]
        lines += [
            rf"\caption{{{_latex(table.caption)}}}\\",
            *heading,
            r"\endfirsthead",
            *heading,
            r"\endhead",
        ]
        lines += [*map(line, table.rows), r"\bottomrule", r"\end{longtable}}", ""]
    return "\n".join(lines)


def as_csv(judgement: Judgement) -> str:
    """Unrounded: a row for each reporter, each cell's lead, and each effect."""
    rows: list[dict[str, Any]] = []
    for cell in judgement.cells:
        shared = {"cell": cell.cell, "n": cell.sizes.trials, "unit": metric_name(cell.metric)}
        rows += [
            shared | vars(one) | {"measure": name, "estimate": one.value}
            for name, one in cell.reporters.items()
        ]
        lead = {"measure": f"lead over {cell.lead.rival}", "finding": cell.verdict, "p_holm": cell.p_holm}
        rows.append(shared | vars(cell.lead) | lead)
    table = pd.DataFrame([*rows, *map(vars, judgement.effects)], columns=_CSV_COLUMNS)
    return table_text(table.astype({"n": "Int64"}))


def _filled(judgement: Judgement) -> list[Table]:
    return [table for table in (verdict_table(judgement), effect_table(judgement)) if table.rows]


def _verdict_row(cell: CellVerdict) -> list[str]:
    (report,), lead = [one for one in cell.reporters.values() if one.role == "self"], cell.lead
    return [
        cell.cell,
        f"{metric_name(cell.metric)} {report.value:.2f} [{report.low:.2f}, {report.high:.2f}]",
        f"{lead.rival}: {cell.reporters[lead.rival].value:.2f}",
        f"{lead.estimate:+.2f} [{lead.low:+.2f}, {lead.high:+.2f}]",
        "<0.001" if cell.p_holm < 0.001 else f"{cell.p_holm:.3f}",
        cell.verdict,
    ]


def _one_line(text: str) -> str:
    return " ".join("".join(sign if sign.isprintable() else " " for sign in text).split())


def _markdown(text: str) -> str:
    # Brackets alone are harmless, and a link needs the parenthesis after them.
    return re.sub(r"[\\`*_<>|$~&]|(?<=\])\(", r"\\\g<0>", _one_line(text))


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(sign, sign) for sign in _one_line(text))
    unbroken = re.sub(r"(?<=\d), (?=[-+]?\d)", ",~", escaped)
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", unbroken).replace("--", "-{}-")
