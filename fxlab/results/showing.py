"""Put text before a reader: on standard error, or in a notebook."""

import html
import re
import sys


def say(line: str, prefix: str = "fxlab: ") -> None:
    print(prefix + line, file=sys.stderr, flush=True)


def without_math(markup: str) -> str:
    """Or MathJax would read the dollar signs in a log or a listing as formulas."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


def with_code(text: str) -> str:
    """As HTML, with what stands between backticks shown as code."""
    return re.sub("`([^`]*)`?", r"<code>\1</code>", html.escape(text))
