"""A dict that prints as a table, in a terminal and in a notebook."""

from html import escape
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Table(dict[K, V]):
    def cells(self) -> list[tuple[str, ...]]:
        """The headings, and then the text of each row."""
        raise NotImplementedError

    def __repr__(self) -> str:
        table = self.cells()
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in table
        )

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        head, *body = self.cells()
        return f"<table>{row(head, 'th')}{''.join(row(cells, 'td') for cells in body)}</table>"
