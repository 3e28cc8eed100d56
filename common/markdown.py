"""Markdown tables, padded so that the columns also align in a terminal."""

import pandas as pd


def format_markdown_table(table: pd.DataFrame, digits: int = 3, missing: str = "") -> str:
    """Return `table` without its index, with floats at `digits` decimals and `missing` in place of missing values."""

    def format_cell(value: object) -> str:
        if pd.isna(value):
            return missing
        return f"{value:.{digits}f}" if isinstance(value, float) else str(value).replace("|", r"\|")

    rows = [[format_cell(value) for value in row] for row in [table.columns, *table.itertuples(index=False)]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths, strict=False))} |" for row in rows)
