"""Hooks for MkDocs, which add the README, the changelog and the commands' help to the site."""

from pathlib import Path

import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from clpool.cli.app import app

ROOT = Path(__file__).resolve().parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, page in (("README.md", "index.md"), ("CHANGELOG.md", "changelog.md")):
        text = (ROOT / source).read_text("utf-8").replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    sections = [
        f"## {name}\n\n```text\n{command.get_help(typer.Context(command, info_name=f'clpool {name}'))}\n```"
        for name, command in (typer.main.get_command(app).commands.items() if "<!-- commands -->" in markdown else ())
    ]
    return markdown.replace("<!-- commands -->", "\n\n".join(sections))
