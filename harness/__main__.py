"""`python -m harness` is `equiv`."""

from harness.cli import main

raise SystemExit(main())
