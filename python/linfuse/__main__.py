"""`python -m linfuse`."""

from linfuse.cli import main

raise SystemExit(main())
