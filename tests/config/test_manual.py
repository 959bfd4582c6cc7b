"""config/README.md, and the pages that it links to, name every key."""

import re

from tests.project import REPOSITORY
from tests.settings import all_settings

README = REPOSITORY / "config" / "README.md"
# The pages for each key: those of the first pattern that it fits.
PAGES = {
    r"\.sabath\.": "sabath",
    r"\.success\b": "stages",
    r"resources\.": "clusters",
    r"\.run\[": "stages",
    r"\.train\.[\w.*\[\]]+$": "training",
    r"\.(model|prepare\[\]|while_loading\[\])\(own\)|\.python\.|\.loss\.": "python",
    r"\((unet|cells)\)": "models segmentation",
    r"\(classes\)": "datasets segmentation",
    r"\.(model|infer)\(": "models",
    r"\.mask\.": "files",
    r"\((reconstruct|synthesise)\)": "datasets ptychography",
    r"^datasets\.|\.(prepare|while_loading)\[": "datasets",
    r"": "",
}


def words_in_code(page):
    """As `key`, as the end of `group.key`, or with a value, as in `{key: 1, other: 2}`."""
    spans = re.findall(r"`([^`\n]+)`", page.read_text())
    return {word for span in spans for word in re.findall(r"(\w+)(?::|$)", span)}


def test_each_key_is_named_on_the_page_of_its_group():
    linked = set(re.findall(r"\(\.\./docs/(\w+)\.md", README.read_text()))
    words = {page: words_in_code(REPOSITORY / "docs" / f"{page}.md") for page in linked}
    own, missing = words_in_code(README), []
    for key, setting in all_settings().items():
        pages = next(pages for pattern, pages in PAGES.items() if re.search(pattern, key)).split()
        named = set().union(*(words[page] for page in pages)) if pages else own
        name = key.rpartition(".")[2]
        # A step is written by its name, and not as `step`.
        if name == "step":
            name = setting.type.strip("'") if "(own)" not in key else "params"
        missing += [key] * (name not in named)
        missing += [key] * any(
            not any(group in each for each in (own, *words.values()))
            for group in re.findall(r"(?:^|\.)(\w+)", key)[:-1]
        )
    assert missing == []
