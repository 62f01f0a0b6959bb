"""`python -m torchkiln` is `kiln`."""

from torchkiln.cli import main

raise SystemExit(main())
