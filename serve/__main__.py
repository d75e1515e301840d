"""`python -m callwright.serve` is the `callwright` command."""

from callwright.serve.cli import main

raise SystemExit(main())
