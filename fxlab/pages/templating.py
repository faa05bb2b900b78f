"""The templates of every page, with the filters that turn markdown, code and outputs into HTML."""

import re
from typing import Any

import jinja2
from markupsafe import Markup
from nbconvert.filters import ansi2html, markdown2html_mistune
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from ..results.showing import with_code

GENERATOR = '<meta name="generator" content="fxlab">'
_PERMALINK = re.compile(r'<a class="anchor-link".*?</a>')


def templates() -> jinja2.Environment:
    made = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True)
    made.filters.update(
        markdown=_markdown,
        contents=_contents,
        python=_python,
        output=_output,
        ticks=lambda text: Markup(with_code(text)),
    )
    made.globals.update(
        generator=Markup(GENERATOR), highlighting=Markup(HtmlFormatter().get_style_defs(".highlight"))
    )
    return made


def _markdown(text: str, page: str = "") -> Markup:
    # Each anchor, and each link to one, gets its page's name, or anchors would collide in the single file.
    markup = _PERMALINK.sub("", markdown2html_mistune(text))
    return Markup(re.sub(r'( id="|<a name="| href="#)', rf"\g<1>{page}-", markup))


def _contents(page: Any) -> list[tuple[str, str]]:
    """The id and the text of each of the page's sections."""
    return re.findall(r'<h2 id="([^"]*)">(.*?)</h2>', _markdown(page.prose, page.name))


def _python(code: str) -> Markup:
    return Markup(highlight(code, PythonLexer(), HtmlFormatter()))


def _output(output: Any) -> Markup:
    data = output.get("data", {})
    if "text/html" in data:
        return Markup(data["text/html"])
    if "text/markdown" in data:
        return _markdown(data["text/markdown"])
    if "image/png" in data:
        return Markup('<img src="data:image/png;base64,{}" alt="{}">').format(
            data["image/png"].strip(), data.get("text/plain", "A plot")
        )
    text = output.get("text") or "\n".join(output.get("traceback", [])) or data.get("text/plain", "")
    return Markup('<pre class="{}">{}</pre>').format(output.output_type, Markup(ansi2html(text)))
