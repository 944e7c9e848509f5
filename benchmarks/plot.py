"""Draws the README's picture from the table in docs/benchmarks.md.

python -m benchmarks.plot > docs/models.svg
"""

from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_LEFT, _TOP, _PANEL, _LINE, _UNIT = 145, 104, 290, 26, 64  # a ratio of 1 is a unit long


def ratios():
    """By file and then by measure."""
    section = PAGE.read_text().partition("### Against llama.cpp")[2].partition("\n#")[0]
    lines = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("|")]
    head, _, *rows = [[cell.strip() for cell in line] for line in lines]
    return {
        ours[0]: {
            name: float(own.replace(",", "")) / float(other.replace(",", ""))
            for name, own, other in [*zip(head, ours, theirs, strict=True)][2:]
            if own
        }
        for ours, theirs in zip(rows[::2], rows[1::2], strict=True)
    }


def svg():
    files = ratios()
    measures = list(max(files.values(), key=len))
    width, height = _LEFT + _PANEL * len(files), _TOP + _LINE * len(measures) + 12
    title = "Strata's speed over llama.cpp's, on the same file"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'role="img" font-family="system-ui, sans-serif" font-size="13" fill="#1c232b">',
        f'<title>{title}</title><rect width="{width}" height="{height}" rx="8" fill="#fff"/>',
        f'<text x="20" y="32" font-size="17" font-weight="600">{title}</text>',
        '<text x="20" y="54" fill="#59636e">One NVIDIA H200, seeded weights, no drafts. '
        "The grey part of a bar is llama.cpp's rate.</text>",
    ]
    for line, name in enumerate(measures):
        parts.append(f'<text x="20" y="{_TOP + _LINE * line + 13}">{name}</text>')
    for panel, (file, found) in enumerate(files.items()):
        x = _LEFT + _PANEL * panel
        parts.append(f'<text x="{x}" y="{_TOP - 12}" font-weight="600">{file}</text>')
        for name, ratio in found.items():
            y, length = _TOP + _LINE * measures.index(name), round(_UNIT * ratio)
            parts += [
                f'<rect x="{x}" y="{y}" width="{length}" height="17" fill="#0b6bcb"/>',
                f'<rect x="{x}" y="{y}" width="{_UNIT}" height="17" fill="#aab3bd"/>',
                f'<text x="{x + length + 6}" y="{y + 13}">{ratio:.2f}&#215;</text>',
            ]
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(svg())
