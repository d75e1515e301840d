"""The `callwright` command, with a module for each subcommand."""

from callwright.serve.cli.commands import main as main
