"""Rows of Markdown tables, as the docs have them."""


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*titles: str) -> str:
    return f"{row(*titles)}\n{'|---' * len(titles)}|"


def print_row(*cells: object) -> None:
    print(row(*cells), flush=True)
