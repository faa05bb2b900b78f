"""A line of text under a notebook's cell."""

from IPython.display import HTML, display

from ..results.showing import with_code


def note(text: str, ok: bool | None = None) -> None:
    """Show `text`, with a tick if `ok` is true and a warning sign if it is false."""
    mark = {True: "&#10003; ", False: "&#9888; ", None: ""}[ok]
    classes = "fxlab-note tex2jax_ignore mathjax_ignore"
    display(HTML(f'<p class="{classes}" style="margin:.2em 0;font-size:.92em">{mark}{with_code(text)}</p>'))
