"""`python -m gradaudit`."""

import sys

from gradaudit._cli import main

sys.exit(main())
