"""The help of every command of both programs can be understood by someone who is new to them."""

import re
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from gpuyard.cli.gpuyard.main import app as gpuyard_app
from gpuyard.cli.kubectl import main as plugin

DOCS = Path(__file__).parents[2] / "docs"
PYTHON_TYPE = re.compile(r"<(str|int|float|bool|path|list|tuple|choice)\b[^>]*>", re.IGNORECASE)
MIN_WORDS = 4


def walk(command, words):
    """Yield the command and each one below it, with the words that name it."""
    yield words, command
    for name, child in getattr(command, "commands", {}).items():
        yield from walk(child, (*words, name))


def all_commands():
    """Return each command with its Typer and its words, by the command line that runs it."""
    commands = {}
    for words, command in walk(typer.main.get_command(gpuyard_app), ()):
        commands[" ".join(("gpuyard", *words))] = (gpuyard_app, words, command)
    commands["kubectl gpu"] = (plugin.build_app([]), (), typer.main.get_command(plugin.build_app([])))
    for name in plugin.COMMANDS:
        app = plugin.build_app([name])
        for words, command in walk(typer.main.get_command(app).commands[name], (name,)):
            commands[" ".join(("kubectl gpu", *words))] = (app, words, command)
    return commands


COMMANDS = all_commands()


def is_whole_sentence(text):
    """The first sentence must say something by itself, and the text must end with a full stop."""
    text = " ".join((text or "").split())
    first_sentence = text.partition(". ")[0]
    return text[:1].isupper() and text.endswith(".") and len(first_sentence.split()) >= MIN_WORDS


@pytest.mark.parametrize("line", COMMANDS)
def test_a_commands_help_is_whole_sentences(line):
    _, _, command = COMMANDS[line]
    assert is_whole_sentence(command.help)


@pytest.mark.parametrize("line", COMMANDS)
def test_each_flags_help_is_whole_sentences(line):
    _, _, command = COMMANDS[line]
    unclear = {flag.opts[0]: flag.help for flag in command.params if not is_whole_sentence(flag.help)}
    assert unclear == {}


@pytest.mark.parametrize("line", COMMANDS)
def test_the_help_shows_no_python_type(line):
    app, words, _ = COMMANDS[line]
    result = CliRunner().invoke(app, [*words, "--help"], env={"NO_COLOR": "1", "COLUMNS": "400"})
    assert result.exit_code == 0
    assert "Usage:" in result.output
    assert [text.strip() for text in result.output.splitlines() if PYTHON_TYPE.search(text)] == []


@pytest.mark.parametrize("line", [line for line in COMMANDS if hasattr(COMMANDS[line][2], "commands")])
def test_a_list_of_commands_cuts_no_sentence_short(line):
    app, words, _ = COMMANDS[line]
    output = CliRunner().invoke(app, [*words, "--help"], terminal_width=78).output
    _, _, listing = output.partition("Commands")
    assert "..." not in listing


def test_the_plugins_list_of_commands_has_a_sentence_for_each():
    assert [name for name, summary in plugin.COMMANDS.items() if not is_whole_sentence(summary)] == []


def test_an_optional_list_of_arguments_is_bracketed_once():
    output = CliRunner().invoke(plugin.build_app(["top"]), ["top", "--help"]).output
    assert output.splitlines()[0].endswith("top [OPTIONS] [NODE]...")


def test_each_plugin_command_has_an_example_in_the_reference():
    examples = re.findall(r"(?m)^(?:\$ )?(kubectl gpu .*)", (DOCS / "reference/kubectl-gpu.md").read_text())
    runnable = [
        line
        for line, (_, _, command) in COMMANDS.items()
        if line.startswith("kubectl gpu") and not hasattr(command, "commands")
    ]
    assert [line for line in runnable if not any(example.startswith(line) for example in examples)] == []
