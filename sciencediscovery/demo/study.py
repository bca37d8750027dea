"""The made-up lake that the demo studies, and the programs that its model "writes"."""

import random

TRUE_MEANS = {"inlet": 2.6, "centre": 3.0, "outlet": 3.5}


def samples() -> str:
    """Eight replicates a site, one of them with a slipped decimal point."""
    generator = random.Random(7)  # noqa: S311
    rows = ["site,replicate,nitrate_mg_l"]
    for site, mean in TRUE_MEANS.items():
        for replicate in range(1, 9):
            value = generator.gauss(mean, 0.09)
            if (site, replicate) == ("inlet", 6):
                value *= 10
            rows.append(f"{site},{replicate},{value:.2f}")
    return "\n".join(rows) + "\n"


def analysis(column: str, limit: str = "float('inf')") -> str:
    return f"""import csv, json, statistics

values = {{}}
for row in csv.DictReader(open("data/nitrate.csv")):
    if (value := float(row["{column}"])) < {limit}:
        values.setdefault(row["site"], []).append(value)

summary = {{
    site: {{"n": len(found), "mean": round(statistics.mean(found), 2), "sd": round(statistics.stdev(found), 2)}}
    for site, found in values.items()
}}
json.dump(summary, open("summary.json", "w"), indent=2)
print(json.dumps(summary))
"""


CHECK = """import csv, statistics

rows = list(csv.DictReader(open("data/nitrate.csv")))
median = statistics.median(float(row["nitrate_mg_l"]) for row in rows)
print([row for row in rows if float(row["nitrate_mg_l"]) > 3 * median])
"""

PLOT = """import json

summary = json.load(open("summary.json"))
scale = 200 / max(site["mean"] + site["sd"] for site in summary.values())
shapes = ['<rect width="480" height="300" fill="white"/>', '<text x="240" y="28">Nitrate (mg/L), mean and SD</text>']
for index, (name, site) in enumerate(summary.items()):
    x, top, spread = 110 + 130 * index, 260 - site["mean"] * scale, site["sd"] * scale
    shapes += [
        f'<rect x="{x - 40}" y="{top:.0f}" width="80" height="{260 - top:.0f}" fill="#5b9bd5"/>',
        f'<path d="M{x} {top - spread:.0f}V{min(260, top + spread):.0f}" stroke="black"/>',
        f'<text x="{x}" y="282">{name}: {site["mean"]}</text>',
    ]
frame = 'xmlns="http://www.w3.org/2000/svg" width="480" height="300" font-family="sans-serif" text-anchor="middle"'
open("figure.svg", "w").write(f"<svg {frame}>\\n" + "\\n".join(shapes) + "\\n</svg>\\n")
print("Wrote figure.svg")
"""

REPORT = """import json

summary = json.load(open("summary.json"))
lines = ["# Nitrate across the lake", "", "| Site | n | Mean (mg/L) | SD |", "| --- | --- | --- | --- |"]
lines += [f"| {name} | {site['n']} | {site['mean']} | {site['sd']} |" for name, site in summary.items()]
lines += ["", f"Nitrate is highest at the {max(summary, key=lambda name: summary[name]['mean'])}.", ""]
open("report.md", "w").write("\\n".join(lines))
print("Wrote report.md")
"""

CAVEAT = """with open("edit.md", "a") as report:
    report.write("\\n## Data quality\\n\\nInlet replicate 6 was left out: it is ten times its neighbours.\\n")
print("Added a section")
"""
