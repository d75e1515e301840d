"""`python -m callwright.serve` is the `callwright` command."""

from callwright.serve.cli.commands import main

raise SystemExit(main())
