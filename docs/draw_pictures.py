"""Redraw the manual's pictures: each is the figure left by the example just above it."""

import re
import sys
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parent
EXAMPLE = re.compile(
    r"^```python\n(.*?)^```\n(?:\n!\[[^\]]*\]\((.*?)\))?", re.DOTALL | re.MULTILINE
)

for page in map(Path, sys.argv[1:]) if sys.argv[1:] else DOCS.rglob("*.md"):
    examples, names = EXAMPLE.findall(page.read_text()), {}
    for code, picture in examples if any(picture for _, picture in examples) else ():
        exec(code, names)
        if picture:
            pyplot.savefig(page.parent / picture, dpi=80, metadata={"Software": None})
            pyplot.close("all")
