"""Draws the tutorial's pictures by running its code: `python docs/draw.py`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

here = Path(__file__).parent
plt.rcParams.update({"figure.figsize": (6, 3), "figure.dpi": 80, "savefig.bbox": "tight"})
exec("\n".join(re.findall(r"```python\n(.*?)```", (here / "tutorial.md").read_text("utf-8"), re.DOTALL)))
for number in plt.get_fignums():
    plt.figure(number).savefig(here / "tutorial" / f"{number}.png")
