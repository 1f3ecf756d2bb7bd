import sys

from titanlite.cli import main

sys.exit(main())
