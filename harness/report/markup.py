"""HTML elements in which every plain string is escaped."""

from collections.abc import Iterable
from html import escape
from typing import TypeAlias


class Html(str):
    """Markup that is safe to put on the page as it stands."""


Content: TypeAlias = "str | Iterable[Content] | None"


def tag(name: str, *content: Content, **attributes: str) -> Html:
    """`name` may carry classes, as in `p.muted`; an underscore in an attribute's name is a hyphen."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    written = "".join(f' {key.replace("_", "-")}="{escape(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{written}>{_markup(content)}</{name}>")


def table(columns: Iterable[str], rows: Iterable[Iterable[Content]], text_columns: int) -> Html:
    """The first `text_columns` hold words; the others hold numbers and are set flush right."""

    def row(name: str, cells: Iterable[Content]) -> Html:
        return tag("tr", (tag(name if i < text_columns else f"{name}.number", c) for i, c in enumerate(cells)))

    body = tag("tbody", (row("td", cells) for cells in rows))
    return tag("div.scroll", tag("table", tag("thead", row("th", columns)), body))


def _markup(content: Content) -> str:
    if content is None:
        return ""
    if isinstance(content, str):
        return content if isinstance(content, Html) else escape(content, quote=False)
    return "".join(map(_markup, content))
