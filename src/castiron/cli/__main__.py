import sys

from castiron.cli import main

sys.exit(main())
