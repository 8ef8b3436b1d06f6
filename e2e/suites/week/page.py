"""The docs' page and the README's picture, from what the week's commands printed."""

import inspect
from html import escape

_HEAD = """# A week on call

Ten tasks with [`kubectl gpu`](kubectl.md). `make week` writes this page from a run of `tests/week`, so
the output is real. It comes from a real control plane and two real kubelets, with simulated GPUs and
stand-ins for the vendors' images. The controller is the chart's, the agents run on their hosts, and the week
takes minutes. A line with no output stands for a step that the test takes in another way.
"""
_PICTURED = ("kubectl gpu explain", "kubectl gpu node")
_CHARACTER, _LINE, _MARGIN = 8.45, 19, 18


def write(path, sections):
    text = _HEAD
    for number, (about, steps) in enumerate(sections, 1):
        title, _, prose = inspect.cleandoc(about).partition("\n")
        shown = "\n".join(f"$ {line}\n{said}".rstrip() for line, said in steps)
        text += f"\n## {number}. {title}\n{prose}\n\n```console\n{shown}\n```\n"
    path.write_text(text)
    steps = [step for _, own in sections for step in own]
    chosen = [next(step for step in steps if step[0].startswith(start)) for start in _PICTURED]
    path.with_suffix(".svg").write_text(_picture(chosen))


def _picture(steps):
    lines = [own for line, said in steps for own in (f"$ {line}", *said.splitlines(), "")][:-1]
    width, height = round(max(map(len, lines)) * _CHARACTER) + _MARGIN * 2, len(lines) * _LINE + _MARGIN * 2
    texts = (
        f'<text x="{_MARGIN}" y="{_MARGIN + _LINE * number - 5}" '
        f'fill="{"#7ee787" if line[0] == "$" else "#e6edf3"}">'
        + escape(line, quote=False).replace(" ", "&#160;")
        + "</text>\n"
        for number, line in enumerate(lines, 1)
        if line
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        'font-family="monospace" font-size="14">\n'
        f'<rect width="{width}" height="{height}" rx="8" fill="#0d1117"/>\n{"".join(texts)}</svg>\n'
    )
