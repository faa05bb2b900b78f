import re

import pytest

from fxlab.pages.templating import templates


@pytest.mark.fast
@pytest.mark.parametrize("anchor", ["## there", '<a id="there"></a>', '<a name="there">', '<b id="there">'])
def test_a_link_within_a_notebook_reaches_its_anchor(anchor):
    page = templates().filters["markdown"](f"[go](#there)\n\n{anchor}", "mine")
    assert re.findall(r'(?:href="#|id="|name=")([^"]*)', page) == ["mine-there", "mine-there"]
