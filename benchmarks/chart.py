"""Draw docs/speed.svg from the rows of docs/performance.md that compare dgd with a peer."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| ([^|]+) \| ([^|]+) \|[^|]+\|[^|]+\| (?:over )?([\d.]+)× \|$", re.MULTILINE)

rows = ROW.findall((DOCS / "performance.md").read_text(encoding="utf-8"))[::-1]
names = [f"{work} | {peer.partition(' (')[0]}".replace("`", "") for work, peer, _ in rows]
ratios = [float(ratio) for *_, ratio in rows]
plt.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "dgd"})
figure, axes = plt.subplots(figsize=(9, 0.18 * len(rows) + 0.8), layout="constrained")
colours = ["#2b6cb0" if ratio >= 1 else "#dd6b20" for ratio in ratios]
axes.barh(
    range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours, tick_label=names
)
axes.set(xscale="log", xlabel="times as fast as the peer", ymargin=0.01)
axes.xaxis.set_major_formatter("{x:g}×")
figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
