"""Writes the page "A week on call", and the README's picture, from what the week's commands printed."""

import inspect
from html import escape

_INTRODUCTION = """# A week on call

This page follows an on-call engineer through ten tasks with [`kubectl gpu`](../reference/kubectl-gpu.md).

The output is real: `make week` writes the page from a run of `e2e/suites/week`. That run has a real control
plane and two real kubelets. The GPUs are simulated, and small stand-ins replace the vendors' images. The
whole week takes a few minutes, which is why the times are close together. Where a command shows no output,
the test takes that step in another way.
"""
_PICTURED_COMMANDS = ("kubectl gpu explain", "kubectl gpu node")

# The picture's measures, in pixels.
_CHARACTER_WIDTH = 8.45
_LINE_HEIGHT = 19
_MARGIN = 18


def write(path, sections):
    text = _INTRODUCTION
    for number, section in enumerate(sections, 1):
        title, _, prose = inspect.cleandoc(section.text).partition("\n")
        console = "\n".join(f"$ {command.line}\n{command.output}".rstrip() for command in section.commands)
        text += f"\n## {number}. {title}\n{prose}\n\n```console\n{console}\n```\n"
    path.write_text(text)

    commands = [command for section in sections for command in section.commands]
    pictured = [
        next(command for command in commands if command.line.startswith(start))
        for start in _PICTURED_COMMANDS
    ]
    path.with_suffix(".svg").write_text(_picture(pictured))


def _picture(commands):
    """Return an SVG of a terminal that shows these commands."""
    lines = "\n\n".join(f"$ {command.line}\n{command.output}" for command in commands).splitlines()
    width = round(max(map(len, lines)) * _CHARACTER_WIDTH) + _MARGIN * 2
    height = len(lines) * _LINE_HEIGHT + _MARGIN * 2
    texts = "".join(_text(line, number) for number, line in enumerate(lines, 1) if line)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        'font-family="monospace" font-size="14">\n'
        f'<rect width="{width}" height="{height}" rx="8" fill="#0d1117"/>\n{texts}</svg>\n'
    )


def _text(line, number):
    colour = "#7ee787" if line.startswith("$") else "#e6edf3"
    content = escape(line, quote=False).replace(" ", "&#160;")
    return f'<text x="{_MARGIN}" y="{_MARGIN + _LINE_HEIGHT * number - 5}" fill="{colour}">{content}</text>\n'
